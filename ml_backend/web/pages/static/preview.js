// Hovering over a thumbnail shows a large preview on the other side of the window.
const DELAY_MS = 350;
let timer;
let preview;

export const getLargeUrl = (thumbnail) => `${(thumbnail.dataset.url ?? thumbnail.src).split("?")[0]}?large=true`;

function hidePreview() {
  clearTimeout(timer);
  preview?.remove();
}

addEventListener("pointerover", ({ target, pointerType, clientX }) => {
  hidePreview();
  if (pointerType !== "mouse" || !target.matches(".strip img")) return;
  timer = setTimeout(() => {
    // The class chooser has its names on the left.
    const className = clientX < innerWidth / 2 || target.closest("#chooser") ? "right" : "left";
    preview = Object.assign(new Image(), { id: "preview", className, src: getLargeUrl(target) });
    (target.closest("dialog") ?? document.body).append(preview);
  }, DELAY_MS);
});
for (const type of ["keydown", "pointerdown", "pointerout", "scroll"]) addEventListener(type, hidePreview);
