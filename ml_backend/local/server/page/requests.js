// Wraps the editor's API requests. Without this, a failed request leaves a spinner or loses the answer.
const nativeFetch = window.fetch.bind(window);

function showSignedOut() {
  const next = encodeURIComponent(location.pathname + location.search);
  showBanner("line", "You are signed out, so nothing more is saved.", {
    "Sign in": () => location.assign(`/user/login/?next=${next}`),
  });
}

/** Repeat a request until the server responds. Resolves to the response and whether it was repeated. */
async function fetchWithRetry(url, options) {
  for (let isRetry = false; ; isRetry = true) {
    try {
      const response = await nativeFetch(url, options);
      if (isRetry) showBanner("line", null);
      return { response, isRetry };
    } catch (error) {
      if (options.signal?.aborted) throw error;
      showBanner("line", "bfal is not running. This page goes on when it is back, and loses no answer.");
      await sleep(POLL_INTERVAL_MS);
    }
  }
}

/** Store a submit that Label Studio refused because another tab had answered the same task. */
async function replaceEarlierAnswer(pathname, options) {
  const { result, was_cancelled: isSkip } = JSON.parse(options.body);
  const { response } = await fetchWithRetry(pathname);
  const earlier = (await response.json()).findLast((one) => one.completed_by === APP_SETTINGS.user.id);
  const prefix = `That ${getTaskNoun()} was already answered in another tab.`;
  if (earlier && !isSkip) {
    const body = JSON.stringify({ result, was_cancelled: false });
    const update = await fetchWithRetry(`/api/annotations/${earlier.id}/`, { ...options, method: "PATCH", body });
    if (update.response.ok) return reloadWithNextTask(`${prefix} Your new answer replaced it.`);
  }
  return reloadWithNextTask(`${prefix} The earlier answer stays.`);
}

/** Return a copy of a task's response in which the picker lists the newest class names. */
async function addNamesToTask(response) {
  const task = await response.json();
  if (Array.isArray(task.data?.classes)) addNewClassNames(task.data.classes);
  return Response.json(task, { status: response.status });
}

/** Whether a task's `response` has tiles that the stored template can show, and the loaded one cannot. */
async function isTemplateStale(response) {
  // The data manager refreshes its project, but the editor keeps the template that it started with.
  const loadedTemplate = window.Htx?.config ?? DM.project.label_config;
  if (supportsTiles(loadedTemplate) || !(await response.clone().json()).data?.tiles) return false;
  const project = await fetchWithRetry(`/api/projects/${DM.project.id}/`);
  return supportsTiles((await project.response.json()).label_config);
}

window.fetch = async (url, options = {}) => {
  const { origin, pathname, searchParams } = new URL(url.url ?? url, location.href);
  if (origin !== location.origin || !pathname.startsWith("/api/") || !isPairProject()) {
    return nativeFetch(url, options);
  }
  const { response, isRetry } = await fetchWithRetry(url, options);
  if (response.status === 401) {
    showSignedOut();
    return new Promise(() => {});
  }
  const isSave = /^(POST|PATCH)$/.test(options.method) && /annotations|drafts/.test(pathname);
  if (isSave && response.status === 404) {
    return reloadWithNextTask(`bfal had withdrawn that ${getTaskNoun()}, so your answer was not needed.`);
  }
  if (isSave && response.status === 409) {
    // After a retry, the first attempt was stored and only its response was lost.
    return isRetry ? reloadWithNextTask() : replaceEarlierAnswer(pathname, options);
  }
  const isNextTask = searchParams.get("id") === "next_task" && response.status === 200;
  if (isNextTask && (await isTemplateStale(response))) return reloadWithNextTask();
  if (!response.ok || !DM.project.label_config.includes("bfal-naming")) return response;
  if (isSave && !pathname.includes("drafts")) recordTypedNames(JSON.parse(options.body).result);
  const isTask = isNextTask || /^\/api\/tasks\/\d+\/?$/.test(pathname);
  return isTask && response.status === 200 ? addNamesToTask(response) : response;
};
