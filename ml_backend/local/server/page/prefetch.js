// Loads the images of the next tasks into the browser's cache while a page is being answered.
const PREFETCH_DELAY_MS = 300; // The current page's examples and rendering come first.
const prefetchedUrls = new Set();
let prefetchedPage = null;

async function prefetchImages() {
  const response = await nativeFetch(`/api/bfal/ahead?project=${DM.project.id}&task=${Htx.task.id}`);
  if (!response.ok) return;
  const { images } = await response.json();
  for (const url of images.filter((image) => !prefetchedUrls.has(image))) {
    const image = await nativeFetch(url, { priority: "low" });
    await image.blob();
    prefetchedUrls.add(url);
  }
}

document.addEventListener("load", () => {
  if (!isPairProject() || prefetchedPage === getPage() || !areImagesLoaded()) return;
  prefetchedPage = getPage();
  setTimeout(() => prefetchImages().catch(console.warn), PREFETCH_DELAY_MS);
}, true);
