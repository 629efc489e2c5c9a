// Search results, which can be selected and corrected like a class's images.
import { actions } from "./page.js";
import { callApi } from "./server.js";
import { initGrid } from "./tiles.js";

actions.download = () => callApi("POST", "search/download").then(actions.refresh);
initGrid({});
