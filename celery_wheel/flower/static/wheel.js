// The server draws the pages. This keeps them fresh, and turns buttons and forms into REST calls.
(() => {
  "use strict";
  const REFRESH_MS = 5000;
  const SCROLLING = ".wheel-graph, .wheel-json, .detail-code, .task-state-filters, .table-responsive";
  const one = (selector, within = document) => within.querySelector(selector);
  const all = (selector) => [...document.querySelectorAll(selector)];
  const live = one("#wheel-live");

  // Through jQuery, to which Flower has taught its XSRF token.
  const send = (type, url, data) =>
    new Promise((resolve, reject) =>
      $.ajax({ type, url, data, contentType: "application/json", dataType: "json" })
        .done(resolve)
        .fail((reply) => reject(reply.responseJSON ?? { error: "Flower does not answer." })),
    );

  function toast(text, kind) {
    const element = $(`<div class="toast text-bg-${kind} border-0" role="status"><div class="toast-body wheel-name">`);
    element.children().text(text);
    element.appendTo("#toast-container").on("hidden.bs.toast", () => element.remove());
    new bootstrap.Toast(element[0], { delay: kind === "danger" ? 10000 : 4000 }).show();
  }

  // A person who has ticked or selected something must not lose it, nor find another run's button under the pointer.
  const isInUse = () => one("input:checked, :focus-visible, #runs button:hover", live) || !getSelection().isCollapsed;

  async function refresh(isAsked) {
    const stale = one("#wheel-stale");
    try {
      const reply = await fetch(location.origin + location.pathname + location.search);
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      const fresh = one("#wheel-live", page).childNodes;
      // What surrounds the live part of an error page is not that of the page itself.
      if (reply.ok && one("#wheel-error")) return location.reload();
      if (isAsked || !isInUse()) {
        const scrolled = all(SCROLLING).map((box) => [box.scrollLeft, box.scrollTop]);
        live.replaceChildren(...fresh);
        all(SCROLLING).forEach((box, at) => box.scrollTo(...(scrolled[at] ?? [0, 0])));
      }
      stale.hidden = true;
    } catch {
      stale.textContent = "This page is out of date: Flower does not answer, or the login has expired.";
      stale.hidden = false;
    }
    enableForSelection();
  }

  async function keepFresh() {
    if (!document.hidden && !isInUse()) await refresh();
    setTimeout(keepFresh, REFRESH_MS);
  }

  const selectedIds = () => all("input[name=ids]:checked").map((box) => box.value);
  const enableForSelection = () => all("[data-selected]").forEach((button) => (button.disabled = !selectedIds().length));

  async function act({ method = "POST", url, done, then }, body) {
    const answer = await send(method, url, body);
    const fill = (text) => text.replace(/{(\w+)}/g, (_, name) => answer[name]);
    if (then) return location.assign(fill(then));
    if (answer.cancelled === false) toast("It is too late to cancel it.", "warning");
    else toast(fill(done), "success");
    await refresh(true);
  }

  function showProblem(form, problem, box = problem?.field) {
    const line = one("[role=alert]", form);
    [line.textContent, line.hidden] = [problem?.error, !problem];
    for (const element of form.elements) element.classList.toggle("is-invalid", element.name === box);
  }

  function checkedJson(text, field) {
    try {
      JSON.parse(text);
    } catch (error) {
      throw { error: `This is not JSON: ${error.message}`, field };
    }
    // The text itself is sent, since JavaScript would round a large number.
    return text;
  }

  document.addEventListener("click", async ({ target }) => {
    const { url, ask, body, selected, opens, closes } = target.dataset ?? {};
    if (opens) one(`#${opens}`).showModal();
    if (closes !== undefined) target.closest("dialog").close();
    if (!url || !target.matches("button") || (ask && !confirm(ask))) return;
    target.disabled = true;
    await act(target.dataset, selected ? JSON.stringify({ ids: selectedIds() }) : body).catch((problem) => toast(problem.error, "danger"));
    target.disabled = false;
    enableForSelection();
  });

  document.addEventListener("change", ({ target }) => {
    if (target.matches("[data-selects-all]")) all("input[name=ids]").forEach((box) => (box.checked = target.checked));
    enableForSelection();
  });

  function onSubmit(form, save) {
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const button = one(".btn-primary", form);
      button.disabled = true;
      showProblem(form, null);
      await save();
      button.disabled = false;
    });
  }

  for (const form of all("dialog form")) {
    function valueOf({ name, type, value }) {
      if (type === "textarea") return checkedJson(value, name);
      return JSON.stringify(type === "datetime-local" ? moment.tz(value, form.dataset.zone).toISOString() : value);
    }
    onSubmit(form, async () => {
      try {
        const boxes = [...form.elements].filter((box) => box.name && box.value.trim());
        await act(form.dataset, `{${boxes.map((box) => `"${box.name}":${valueOf(box)}`)}}`);
        form.closest("dialog").close();
      } catch (problem) {
        showProblem(form, problem);
      }
    });
  }

  function setUpEditor(form) {
    const box = (name) => form.elements.namedItem(name);
    const { api, list, zone } = form.dataset;
    const nameInUrl = () => encodeURIComponent(box("name").value);
    const CALENDAR = ["when", "tz"];
    const ALL = [...CALENDAR, "name", "task", "args", "kwargs", "missed", "overlap", "priority", "retries", "timeout", "description", "more"];

    function body(names) {
      const kind = box("kind").value;
      const pairs = names.map((name) => {
        // A time with no offset is in the zone that the empty box shows.
        const implied = name === "tz" && kind === "once" && !/(z|[+-]\d\d:\d\d)$/i.test(box("when").value.trim());
        const text = name === "name" ? box(name).value : box(name).value.trim() || (implied ? zone : "");
        if (!text || box(name).disabled) return "";
        if (name === "more" && !text.startsWith("{")) throw { error: "Other keywords must be a JSON object.", field: name };
        if (name === "more") return checkedJson(text, name).slice(1, -1).trim();
        const isJson = name === "args" || name === "kwargs" || (name === "when" && kind === "solar");
        return `"${name === "when" ? kind : name}":${isJson ? checkedJson(text, name) : JSON.stringify(text)}`;
      });
      return `{${pairs.filter(Boolean)}}`;
    }

    // The whole definition tells more, such as an interval's phase, but is refused until it is complete.
    async function firings() {
      const calendar = await send("POST", `${api}/preview`, body(CALENDAR));
      try {
        if (!box("name").value || !box("task").value) return calendar;
        const { when, upcoming } = await send("PUT", `${api}/schedules/${nameInUrl()}?dry_run=true`, body(ALL));
        return upcoming.length ? { ...calendar, when, upcoming } : calendar;
      } catch {
        return calendar;
      }
    }

    let latest = 0;
    async function preview(turn) {
      if (turn !== latest || !box("when").value.trim()) return;
      const { when, tz, upcoming = [], notes = [], error } = await firings().catch((problem) => problem);
      if (turn !== latest) return;
      $("#preview p").text(error ?? (upcoming.length ? when : `${when}. That is never again.`)).toggleClass("text-danger", !!error);
      const lines = upcoming.map((at) => $("<li>").text(moment(at).tz(tz ?? zone).format("ddd YYYY-MM-DD HH:mm:ss z")));
      $("#preview ol").empty().append(lines);
      $("#preview small").text(notes.join(" "));
    }

    function onInput() {
      const kind = box("kind");
      box("when").placeholder = kind.selectedOptions[0].dataset.example;
      const needsZone = /"(relative|start_at|end_at)"/.test(box("more").value);
      box("tz").disabled = kind.value === "solar" || (kind.value === "every" && !needsZone);
      setTimeout(preview, 250, ++latest);
    }

    onSubmit(form, async () => {
      try {
        const [method, url] = box("name").readOnly ? ["PUT", `${api}/schedules/${nameInUrl()}`] : ["POST", `${api}/schedules`];
        await send(method, url, body(ALL));
        location.assign(`${list}/${nameInUrl()}`);
      } catch (problem) {
        const { field } = problem;
        const isCalendar = field === "schedule" || field === box("kind").value;
        showProblem(form, problem, isCalendar ? "when" : field && (box(field) ? field : "more"));
      }
    });
    $("#zones").append(moment.tz.names().map((name) => $("<option>").val(name)));
    form.addEventListener("input", onInput);
    onInput();
  }

  enableForSelection();
  if (one("#editor")) setUpEditor(one("#editor"));
  else if ("refreshes" in live.dataset) setTimeout(keepFresh, REFRESH_MS);
})();
