// Every page works without this script. It adds Airflow's theme and time zone, live progress, and links out of the frame.
"use strict";

const airflow = window.frameElement ? window.parent : null;

function followTheme() {
  const dark = airflow
    ? airflow.document.documentElement.classList.contains("dark")
    : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.classList.toggle("dark", dark);
}

function polish(part) {
  const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
  // Swedish dates are written as Airflow writes them.
  const format = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium", timeZone });
  for (const time of part.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = format.format(new Date(time.dateTime));
  }
  for (const log of part.querySelectorAll("[data-end]")) log.scrollTop = log.scrollHeight;
}

let shown = null;

async function refresh() {
  if (!document.hidden && getSelection().isCollapsed) {
    const response = await fetch(location.href).catch(() => null);
    if (response?.status === 401) return location.reload();
    const html = response?.ok ? await response.text() : shown;
    if (html !== shown) replaceMain(new DOMParser().parseFromString((shown = html), "text/html").querySelector("main"));
  }
  scheduleRefresh();
}

function replaceMain(fresh) {
  const old = document.querySelector("main");
  const controls = (main) => [...main.querySelectorAll("a[href], summary, pre[tabindex]")];
  const focused = controls(old).indexOf(document.activeElement);
  for (const details of old.querySelectorAll("details[data-chosen]")) {
    const same = fresh.querySelector(`#${CSS.escape(details.id)}`);
    same?.toggleAttribute("open", details.open);
    same?.toggleAttribute("data-chosen", true);
  }
  old.replaceWith(fresh);
  polish(fresh);
  controls(fresh)[focused]?.focus({ preventScroll: true });
}

function scheduleRefresh() {
  const seconds = Number(document.querySelector("main").dataset.refresh);
  if (seconds) setTimeout(refresh, seconds * 1000);
}

async function copy(link) {
  try {
    await navigator.clipboard.writeText(link.href);
    link.textContent = "Copied";
  } catch {
    // Without HTTPS there is no clipboard, so the link is offered for copying by hand.
    const field = Object.assign(document.createElement("input"), { value: link.href, readOnly: true, ariaLabel: "Link" });
    link.replaceWith(field);
    field.select();
  }
}

document.addEventListener("click", (event) => {
  event.target.closest("summary")?.parentElement.toggleAttribute("data-chosen", true);
  const link = event.target.closest("a[data-copy], a[data-airflow]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if ("copy" in link.dataset) {
    event.preventDefault();
    copy(link);
  } else if (airflow) {
    // Followed as it is, the link would open a second Airflow inside the frame. Airflow's router follows it instead.
    event.preventDefault();
    airflow.history.pushState(null, "", link.href);
    airflow.dispatchEvent(new airflow.PopStateEvent("popstate"));
  }
});

document.addEventListener("DOMContentLoaded", () => {
  const onward = document.querySelector("a[data-follow]"); // a search that has found nothing so far
  if (onward) location.replace(onward.href);
  scheduleRefresh();
  polish(document);
});

followTheme();
if (airflow) new MutationObserver(followTheme).observe(airflow.document.documentElement, { attributeFilter: ["class"] });
