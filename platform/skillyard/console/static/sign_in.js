// A link's token is in the fragment. It leaves the address at once, and only a click spends it,
// so a preview, a prefetch or a mail scanner that runs scripts does not.
function takeToken() {
  const token = location.hash.slice(1);
  if (!token) return;
  history.replaceState(null, "", location.pathname);
  const card = document.getElementById("by-link");
  card.querySelector("[name=link]").value = token;
  card.hidden = false;
  document.getElementById("by-key").hidden = true;
  card.querySelector("button").focus();
}

takeToken();
addEventListener("hashchange", takeToken);
