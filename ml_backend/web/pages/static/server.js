// Requests to bfal. A failure throws an Error with a message for the user.
const { root, project, secret } = document.body.dataset;

/** The page's metadata filter, to append to another URL's query. */
export const whereQuery = new URLSearchParams(location.search)
  .getAll("where")
  .map((condition) => `&where=${encodeURIComponent(condition)}`)
  .join("");

const getApiUrl = (route) => `${root}api/projects/${project}/${route}`;

async function fetchOrThrow(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("bfal does not answer. Is it still running?");
  });
  if (response.status === 401) throw new Error("You are signed out. Reload the page to sign in.");
  return response;
}

export async function sendJson(method, url, body) {
  const headers = { "Content-Type": "application/json", "X-Bfal-Page": secret };
  // keepalive: a name still arrives when it was typed just before leaving the page.
  const response = await fetchOrThrow(url, { method, headers, body: JSON.stringify(body), keepalive: true });
  const parsed = await response.json().catch(() => ({}));
  if (response.ok) return parsed;
  throw Object.assign(new Error(parsed.detail ?? `bfal failed (${response.status}).`), parsed);
}

export const callApi = (method, route, body) => sendJson(method, getApiUrl(route), body);

/** Fetch a whole or partial page, and parse it into a document. */
export async function fetchPage(url) {
  const response = await fetchOrThrow(url);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.ok) return page;
  const detail = page.querySelector("#detail")?.textContent ?? `bfal failed (${response.status}).`;
  throw Object.assign(new Error(detail), { status: response.status });
}
