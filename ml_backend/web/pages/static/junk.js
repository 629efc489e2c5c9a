// The Junk page: select images, and return them to the pool.
import { $, actions, reportEdit, sendEdit } from "./page.js";
import { getImageId, getSelectedTiles, initGrid } from "./tiles.js";

actions.restore = async () => {
  const images = getSelectedTiles().map(getImageId);
  if (!images.length) return;
  reportEdit(await sendEdit("POST", "junk/restore", { images }, $(".grid")));
  await actions.refresh();
};

initGrid({});
