// Where the credits went: by consumer, by endpoint and by request.

import { html } from "./dom.js";
import { count, interval, sum } from "./format.js";
import { badge, bar, blank, copyButton, fold, note, panel, table } from "./widgets.js";

/** @import { Consumer, DearRequest, Report, Usage } from "./report" */
/** @import { Column, View } from "./widgets.js" */

const CONSUMERS_SHOWN = 12;
const REQUESTS_SHOWN = 6;
const NEARLY_SPENT = 0.9;

/** @param {Usage} usage */
const requests = (usage) => sum(Object.values(usage.requests));

/** @type {(a: Usage, b: Usage) => number} */
const mostExpensiveFirst = (a, b) => b.spent - a.spent || a.name.localeCompare(b.name);

/** @param {Consumer} consumer */
const isActive = (consumer) => requests(consumer) + consumer.queued + consumer.spent > 0;

/** @param {Report} report */
export const hasTraffic = (report) => report.consumers.some(isActive);

/** @type {(all: Usage[]) => Column<Usage>[]} */
function creditColumns(all) {
  const most = Math.max(...all.map(({ spent, saved }) => spent + saved));
  return [
    ["Spent", "number strong spent-key", ({ spent }) => count(spent)],
    ["Saved", "number saved-key", ({ saved }) => count(saved)],
    [
      "Compared",
      "bars",
      ({ spent, saved }) => bar("bar", most, [spent, "spent"], [saved, "saved"]),
    ],
    ["Requests", "number", (usage) => count(requests(usage))],
  ];
}

/** @param {Consumer} consumer */
function budgetUse({ budget, spent_this_window: spent }) {
  if (budget === null) return null;
  const tone = spent >= budget ? "bad" : spent >= budget * NEARLY_SPENT ? "warn" : "spent";
  const meter = bar("meter", budget, [spent, tone]);
  return html("div", { class: "gauge" }, `${count(spent)} of ${count(budget)}`, meter);
}

/** @param {Consumer} consumer */
const maxAge = ({ pace, max_age_seconds }) =>
  html("span", {}, pace && badge("plain", "paced"), ` ${interval(max_age_seconds)}`);

/** @type {(report: Report, view: View) => Element | false} */
export function consumersPanel(report, view) {
  // The catch-all consumer always exists, and is only noise until something uses it.
  const consumers = report.consumers
    .filter((it) => isActive(it) || it.name !== "default" || it.budget !== null)
    .sort(mostExpensiveFirst);
  /** @type {Column<Consumer>[]} */
  const columns = [
    ["Consumer", "name", ({ name }) => name],
    ...creditColumns(consumers),
    [
      "Refused",
      "number",
      ({ requests: { refused } }) => refused > 0 && badge("bad", count(refused)),
    ],
    ["Queued", "number", ({ queued }) => queued > 0 && badge("warn", count(queued))],
    ["Budget used", "wide", budgetUse],
    ["Reserve", "number", ({ reserve }) => reserve !== null && count(reserve)],
    ["Priority", "number", ({ priority }) => count(priority)],
    ["Max age", "number", maxAge],
  ];
  const [shown, more] = fold("consumers", consumers, CONSUMERS_SHOWN, view);
  const rows = table("Consumers", columns, shown, ({ name }) => name);
  const scope = note("Totals since the start; budgets for this window");
  return consumers.length > 0 && panel("consumers", "Consumers", more ?? scope, rows);
}

/** @param {Report} report */
export function endpointsPanel(report) {
  const endpoints = report.endpoints
    .filter((it) => requests(it) + it.spent > 0)
    .sort(mostExpensiveFirst);
  /** @type {Column<Usage>[]} */
  const columns = [["Endpoint", "name", ({ name }) => name], ...creditColumns(endpoints)];
  const rows = table("Endpoints", columns, endpoints, ({ name }) => name);
  return panel("endpoints", "Endpoints", null, endpoints.length ? rows : blank("No answers yet."));
}

/** @type {(report: Report, view: View) => Element} */
export function dearestPanel({ dearest }, view) {
  /** @type {Column<DearRequest>[]} */
  const columns = [
    ["Request", "request", ({ request }) => html("code", { title: request }, request)],
    ["Consumer", "by", ({ consumer }) => html("span", { title: consumer }, consumer)],
    ["Calls", "number", ({ calls }) => count(calls)],
    ["Credits", "number strong", ({ credits }) => count(credits)],
  ];
  const [shown, more] = fold("requests", dearest, REQUESTS_SHOWN, view);
  const rows = table(
    "Most expensive requests",
    columns,
    shown,
    (it) => `${it.consumer} ${it.request}`,
  );
  const body = dearest.length ? rows : blank("Nothing has cost a credit yet.");
  return panel("dearest", "Most expensive requests", more, body);
}

/** @param {View} view */
export function welcomePanel(view) {
  const base = new URL("../as/my-app", location.href).href;
  return panel(
    "welcome",
    "No requests yet",
    null,
    html("p", {}, "Give an app this base URL in place of the vendor's, and it will appear here."),
    html(
      "p",
      { class: "address" },
      html("code", {}, base),
      copyButton("Copy", "base URL", base, view),
    ),
    note("Replace my-app with a name for each app, to see what each one spends. To try it:"),
    html("p", {}, html("code", {}, `curl ${base}/v1/stocks/quotes/AAPL/`)),
  );
}
