// The map's canvas: pan, zoom, previews, and selection by lasso, click or key.
import { pointer, polygonContains, select, zoom, zoomIdentity, zoomTransform } from "./d3.js";
import { MapPainter } from "./map_painter.js";
import { $ } from "./page.js";

const MARGIN = 28;
const MAX_ZOOM = 400;
const ZOOM_STEP = 1.5;
const PAN_STEP = 30;
const RING_RADIUS = 30;
const HIT_RADIUS = 12;
const LABEL_OFFSET = 15; // so that a label does not hide a small cluster
const PREVIEW_OFFSET = 18;
const TRANSITION_MS = 700;
const THUMBNAIL_DELAY_MS = 150; // after the last movement, before more thumbnails are requested

export const canvas = $("#map");
const preview = $("#map-preview");
const isPressed = (selector) => $(selector).ariaPressed === "true";
const getThumbnailUrl = (id) => canvas.dataset.thumbnailUrl.replace("/ID/", `/${id}/`);
const painter = new MapPainter(canvas, getThumbnailUrl, requestDraw);

let map = { images: [], x: [], y: [], group: [], groups: [] };
let mask = null;
let onSelect;
let transition = null; // the earlier positions, and the time at which points left them
let lasso = null;
let showsRing = false;
let frameRequest = 0;
let thumbnailTimer = 0;
// The position of each point on the canvas, and the indices of those that are visible.
let screen = { x: new Float32Array(), y: new Float32Array(), indices: new Uint32Array() };

/** `callback` gets the indices of the chosen points, and whether they add to the selection. */
export const setSelectHandler = (callback) => (onSelect = callback);

/** Show the API's `nextMap`. If it has the same images as the last, points move gradually. */
export function showMap(nextMap) {
  const hasSameImages = nextMap.images.length === map.images.length && nextMap.images.every((id, index) => id === map.images[index]);
  const hasMoved = hasSameImages && nextMap.x.some((x, index) => x !== map.x[index]);
  const isAnimated = hasMoved && !matchMedia("(prefers-reduced-motion)").matches;
  transition = isAnimated ? { x: map.x, y: map.y, startTime: performance.now() } : null;
  map = nextMap;
  screen = { x: new Float32Array(map.x.length), y: new Float32Array(map.x.length), indices: new Uint32Array() };
  requestDraw();
}

/** Fade the points that are 0 in `nextMask`, or none if it is null. */
export function highlightPoints(nextMask) {
  mask = nextMask;
  requestDraw();
}

function requestDraw() {
  frameRequest ||= requestAnimationFrame(drawFrame);
}

/** Return the linear map from the unit square to the canvas, under the current zoom. */
function getScale() {
  const { k, x, y } = zoomTransform(canvas);
  return {
    left: x + k * MARGIN,
    top: y + k * MARGIN,
    width: k * (canvas.clientWidth - 2 * MARGIN),
    height: k * (canvas.clientHeight - 2 * MARGIN),
  };
}

function projectPoints({ left, top, width, height }) {
  const { clientWidth, clientHeight } = canvas;
  const progress = transition ? Math.min((performance.now() - transition.startTime) / TRANSITION_MS, 1) : 1;
  if (progress === 1) transition = null;
  const remaining = (1 - progress) ** 3;
  const start = transition ?? map;
  const visible = new Uint32Array(map.x.length);
  let count = 0;
  for (let index = 0; index < visible.length; index++) {
    const x = left + width * (map.x[index] + remaining * (start.x[index] - map.x[index]));
    const y = top + height * (map.y[index] + remaining * (start.y[index] - map.y[index]));
    screen.x[index] = x;
    screen.y[index] = y;
    if (x >= 0 && y >= 0 && x <= clientWidth && y <= clientHeight) visible[count++] = index;
  }
  screen.indices = visible.subarray(0, count);
}

function drawFrame() {
  frameRequest = 0;
  const scale = getScale();
  const { left, top, width, height } = scale;
  projectPoints(scale);
  painter.startFrame();
  if (transition) {
    painter.drawPoints(map, screen, mask);
    requestDraw();
  } else if (isPressed("#thumbnails")) {
    painter.drawThumbnails(map, screen, mask, [left, top], !thumbnailTimer);
  } else {
    painter.drawPoints(map, screen, mask);
    const classes = map.groups.filter((group) => group.class_id && group.size && !mask);
    painter.drawLabels(classes.map(({ label, x, y }) => ({ text: label, x: left + width * x, y: top + height * y - LABEL_OFFSET })));
  }
  if (lasso) painter.drawOutline(lasso);
  else if (showsRing) painter.drawOutline(getRing());
}

/** Return the polygon at the canvas's centre that Space selects. */
function getRing() {
  const angles = Array.from({ length: 32 }, (_, index) => (Math.PI * index) / 16);
  return angles.map((angle) => [
    canvas.clientWidth / 2 + RING_RADIUS * Math.cos(angle),
    canvas.clientHeight / 2 + RING_RADIUS * Math.sin(angle),
  ]);
}

const findPointsInPolygon = (polygon) => screen.indices.filter((index) => polygonContains(polygon, [screen.x[index], screen.y[index]]));

/** Return the index of the visible point nearest to [x, y], or -1 if none is within HIT_RADIUS. */
function findNearestPoint([x, y]) {
  let nearest = -1;
  let minSquaredDistance = HIT_RADIUS ** 2;
  for (const index of screen.indices) {
    const squaredDistance = (screen.x[index] - x) ** 2 + (screen.y[index] - y) ** 2;
    if (squaredDistance > minSquaredDistance) continue;
    nearest = index;
    minSquaredDistance = squaredDistance;
  }
  return nearest;
}

function showPreview(event) {
  const index = findNearestPoint(pointer(event, canvas));
  preview.hidden = index < 0;
  if (index < 0) return;
  const url = getThumbnailUrl(map.images[index]);
  if ($("img", preview).getAttribute("src") !== url) $("img", preview).src = url;
  $("figcaption", preview).textContent = map.groups[map.group[index]].label;
  preview.style.left = `${Math.min(event.clientX + PREVIEW_OFFSET, innerWidth - preview.offsetWidth)}px`;
  preview.style.top = `${Math.min(event.clientY + PREVIEW_OFFSET, innerHeight - preview.offsetHeight)}px`;
}

const isAdditive = (event) => event.ctrlKey || event.metaKey;
const startsLasso = (event) => !event.button && (event.shiftKey || isPressed("#lasso"));
const zoomBehavior = zoom()
  .scaleExtent([0.5, MAX_ZOOM])
  .clickDistance(3)
  .filter((event) => event.type === "wheel" || !(event.button || startsLasso(event)))
  .on("zoom", () => {
    preview.hidden = true;
    clearTimeout(thumbnailTimer);
    thumbnailTimer = setTimeout(() => {
      thumbnailTimer = 0;
      requestDraw();
    }, THUMBNAIL_DELAY_MS);
    requestDraw();
  });
const target = select(canvas).call(zoomBehavior).on("dblclick.zoom", null);

let hasDrawnLasso = false;
canvas.addEventListener("pointerdown", (event) => {
  showsRing = hasDrawnLasso = false;
  if (!startsLasso(event)) return;
  lasso = [pointer(event, canvas)];
  preview.hidden = true;
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  if (!lasso) return event.buttons || showPreview(event);
  const [x, y] = pointer(event, canvas);
  // Few vertices keep the test of 100,000 points quick.
  if (Math.hypot(x - lasso.at(-1)[0], y - lasso.at(-1)[1]) > 4) lasso.push([x, y]);
  requestDraw();
});
canvas.addEventListener("pointerup", (event) => {
  hasDrawnLasso = lasso?.length > 2;
  if (hasDrawnLasso) onSelect(findPointsInPolygon(lasso), isAdditive(event));
});
canvas.addEventListener("lostpointercapture", () => {
  lasso = null;
  requestDraw();
});
canvas.addEventListener("click", (event) => {
  const index = findNearestPoint(pointer(event, canvas));
  if (!hasDrawnLasso && index >= 0) onSelect([index], isAdditive(event));
});
canvas.addEventListener("pointerleave", () => (preview.hidden = true));
canvas.addEventListener("keydown", (event) => {
  const { key } = event;
  if (event.altKey || (isAdditive(event) && key !== " ")) return;
  const direction = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[key];
  const factor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP }[key];
  const step = (PAN_STEP * (event.shiftKey ? 5 : 1)) / zoomTransform(canvas).k;
  if (direction) zoomBehavior.translateBy(target, step * direction[0], step * direction[1]);
  else if (factor) zoomBehavior.scaleBy(target, factor);
  else if (key === " ") {
    projectPoints(getScale()); // The last key's movement may not be drawn yet.
    onSelect(findPointsInPolygon(getRing()), isAdditive(event));
  } else return;
  showsRing = true;
  requestDraw();
  event.preventDefault();
  event.stopPropagation(); // The grid of selected images has other uses for these keys.
});

for (const button of [$("#lasso"), $("#thumbnails")]) {
  button.addEventListener("click", () => {
    button.ariaPressed = button.ariaPressed !== "true";
    requestDraw();
  });
}
$("#fit").addEventListener("click", () => zoomBehavior.transform(target, zoomIdentity));
new ResizeObserver(requestDraw).observe(canvas);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", requestDraw);
