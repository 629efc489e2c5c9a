// The token arrives in the link's fragment, which browsers never send, or through the form.
const form = document.querySelector("form");

async function signIn(token) {
  let message = "That is not this bfal's token.";
  try {
    const headers = { Authorization: `Bearer ${token.trim()}` };
    const response = await fetch(`${document.body.dataset.root}session`, { method: "POST", headers });
    if (response.ok) return location.reload();
  } catch {
    if (/^[ -~]*$/.test(token)) message = "bfal does not answer. Is it still running?";
  }
  form.querySelector("[role=alert]").textContent = message;
}

function signInFromFragment() {
  if (!location.hash.startsWith("#token=")) return;
  const token = decodeURIComponent(location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname + location.search);
  signIn(token);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(form.querySelector("input").value);
});
addEventListener("hashchange", signInFromFragment);
signInFromFragment();
