// The server draws everything. This keeps the page fresh, and posts buttons and forms to their actions.
(() => {
  "use strict";
  const REFRESH_MS = 5000;
  const STALE_MS = 4000;
  const GIVE_UP_MS = 20000;
  const LONGEST_ACTION_MS = 120000;
  const one = (selector, within = document) => within.querySelector(selector);
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const [live, stale, dialog] = ["#wheel-live", "#wheel-stale", "#wheel-dialog"].map((id) => one(id));

  // Changes only what differs, so that focus, selected text, ticks, typing and scrolling all stay.
  function morph(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
      return old;
    }
    // A tick goes on standing for the row as it was when it was ticked.
    if (old.checked) return old;
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const spare = [...old.childNodes];
    const children = [...fresh.childNodes].map((child) => {
      const at = spare.findIndex((node) => node.nodeName === child.nodeName && node.id === child.id);
      return at < 0 ? child : morph(spare.splice(at, 1)[0], child);
    });
    spare.forEach((node) => node.remove());
    children.forEach((child, at) => {
      // An element that is moved loses the focus, so the blank text between elements gives way.
      while (old.childNodes[at] !== child && old.childNodes[at]?.nodeValue?.trim() === "") old.childNodes[at].remove();
      if (old.childNodes[at] !== child) old.insertBefore(child, old.childNodes[at] ?? null);
    });
    return old;
  }

  function showStale(why) {
    stale.textContent = why ? `This page is out of date. ${why}` : "";
    stale.hidden = !why;
  }

  let refreshes = 0;
  async function refresh() {
    const turn = ++refreshes;
    const slow = setTimeout(() => turn === refreshes && showStale("Flower is not answering."), STALE_MS);
    let why, page;
    try {
      const url = location.origin + location.pathname + location.search;
      const reply = await fetch(url, { redirect: "manual", signal: AbortSignal.timeout(GIVE_UP_MS) });
      page = new DOMParser().parseFromString(await reply.text(), "text/html");
      if (reply.type === "opaqueredirect" || reply.status === 401) why = "The login has expired. Reload to log in.";
      else if (!reply.ok) why = one("#wheel-error", page)?.textContent ?? `Flower answers with status ${reply.status}.`;
    } catch {
      why = "Flower is not answering.";
    }
    clearTimeout(slow);
    if (turn !== refreshes) return;
    showStale(why);
    const hadFocus = live.contains(document.activeElement);
    if (!why) morph(live, one("#wheel-live", page));
    if (hadFocus && !live.contains(document.activeElement)) live.focus({ preventScroll: true });
  }

  const refreshIfLive = () => "refreshes" in live.dataset && !document.hidden && refresh();
  const keepFresh = () => setTimeout(() => Promise.resolve(refreshIfLive()).finally(keepFresh), REFRESH_MS);

  function toast({ message, tone }) {
    const element = $(`<div class="toast text-bg-${tone} border-0" role="status"><div class="toast-body wheel-name">`);
    element.children().text(message);
    element.appendTo("#toast-container").on("hidden.bs.toast", () => element.remove());
    new bootstrap.Toast(element[0], { delay: tone === "success" ? 5000 : 15000 }).show();
  }

  // Through jQuery, to which Flower has taught its XSRF token.
  const post = (url, values) =>
    $.ajax({ type: "POST", url, data: JSON.stringify(values), contentType: "application/json", timeout: LONGEST_ACTION_MS }).catch(
      (reply) => reply.responseJSON ?? { error: "Flower did not answer, so this may or may not have been done." },
    );

  function valuesOf(source) {
    const values = JSON.parse(source.dataset.values);
    if ("ticked" in source.dataset) values.seen = all("[name=seen]:checked").map((box) => box.value);
    return source.matches("form") ? { ...values, ...Object.fromEntries(new FormData(source)) } : values;
  }

  // The message stands beside the box at fault, which takes the focus, or else at the foot of the form.
  function showProblem(form, { error, field }) {
    const box = error && field && form.elements.namedItem(field);
    const line = one("[role=alert]", form);
    all("[aria-invalid]", form).forEach((marked) => marked.removeAttribute("aria-invalid"));
    (box ? box.closest(".wheel-box") : one(".wheel-foot", form)).append(line);
    [line.textContent, line.hidden] = [error, !error];
    if (box) box.setAttribute("aria-invalid", "true"), box.focus();
  }

  async function act(source) {
    const page = document.body.classList;
    if (page.contains("wheel-posting")) return;
    page.add("wheel-posting");
    const { action, then } = source.dataset;
    const answer = await post(action, valuesOf(source));
    page.remove("wheel-posting");
    if (source.matches("form") && source.checkVisibility()) showProblem(source, answer);
    else if (answer.error) toast({ message: answer.error, tone: "danger" });
    if (answer.error) return;
    if (answer.markup) {
      dialog.innerHTML = answer.markup;
      Object.assign(one("form", dialog).dataset, { action }, then && { then });
      return dialog.open || dialog.showModal();
    }
    const next = answer.go_to ?? (answer.tone === "success" && then);
    if (next) return sessionStorage.setItem("wheel", JSON.stringify(answer)), location.assign(next);
    dialog.close();
    toast(answer);
    all("input:checked", live).forEach((box) => (box.checked = false));
    await refresh();
  }

  let previews = 0;
  function preview(form) {
    const turn = ++previews;
    setTimeout(async () => {
      if (turn !== previews) return;
      const { markup, error } = await post(form.dataset.preview, valuesOf(form));
      if (turn === previews) $("#preview").empty().append(markup ?? $('<p class="text-danger mb-0">').text(error));
    }, 250);
  }

  document.addEventListener("click", (event) => {
    const { target } = event;
    // The second half of a double click would land on whatever the first half has put there.
    if (event.detail > 1 && target.matches(".wheel button")) event.preventDefault();
    else if (target.matches("[data-closes]")) dialog.close();
    else if (target.matches("button[data-action]")) act(target);
    else if (target.matches("[data-ticks-all]")) all("[name=seen]").forEach((box) => (box.checked = target.checked));
  });
  document.addEventListener("submit", (event) => {
    if (event.target.dataset.action) event.preventDefault(), act(event.target);
  });
  document.addEventListener("input", ({ target }) => target.form?.dataset.preview && preview(target.form));
  document.addEventListener("visibilitychange", refreshIfLive);

  if (sessionStorage.getItem("wheel")) toast(JSON.parse(sessionStorage.getItem("wheel")));
  sessionStorage.removeItem("wheel");
  all("form[data-preview]").forEach(preview);
  keepFresh();
})();
