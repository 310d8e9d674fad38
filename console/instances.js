// Every instance that the caller manages: listed once, and then kept up by /events.
import { follow, get, path } from "./api.js";
import { badge, empty, fill, h, refill, select, table, throttle } from "./dom.js";
import * as format from "./format.js";
import { hostPlots } from "./traffic.js";

const PAGE_ROWS = 50;

/** @typedef {import("./api.js").Summary} Summary */

const collator = new Intl.Collator(undefined, { numeric: true });
/** @param {Summary} a @param {Summary} b */
const failedFirst = (a, b) => Number(b.state === "failed") - Number(a.state === "failed") || collator.compare(a.name, b.name);

/** @param {Summary} instance */
const toRow = ({ instance_id, name, workspace_id, state, error }) => [
    [h("a", { href: path`#/instances/${instance_id}`, "data-key": `row ${instance_id}` }, name),
        error && h("small", { class: "reason" }, error)],
    workspace_id,
    h("code", {}, instance_id),
    badge(state),
];

/** @param {import("./main.js").Context} context */
export function instancesPage({ me, signal }) {
    /** @type {Map<string, Summary>} */
    let all = new Map();
    let chosenState = "", page = 0;

    const managed = me.workspaces.filter(({ role }) => role !== "call").map(({ id }) => [id]);
    const choose = (state = chosenState, number = 0) => {
        [chosenState, page] = [state, number];
        draw();
    };
    const search = h("input", { type: "search", placeholder: "Search by name or id", "aria-label": "Search", oninput: () => choose() });
    const workspace = select([["", "All workspaces"], ...managed], { "aria-label": "Workspace", onchange: () => choose() });
    const chips = h("div", { class: "chips", role: "group", "aria-label": "State" });
    const list = h("div", {}, empty("Loading…"));

    /** @param {string} state @param {number} count */
    const chip = (state, count) =>
        h("button", { "aria-pressed": String(state === chosenState), "data-key": `state ${state}`, onclick: () => choose(state) },
            state || "all", " ", h("b", {}, format.number(count)));

    /** @param {string} label @param {number} to @param {number} pages */
    const turn = (label, to, pages) =>
        h("button", { "data-key": label, "aria-disabled": (to < 0 || to >= pages) && "true", onclick: () => choose(chosenState, to) }, label);

    function draw() {
        const words = search.value.trim().toLowerCase();
        const found = [...all.values()].filter((i) =>
            (!workspace.value || i.workspace_id === workspace.value) && `${i.name}\n${i.instance_id}`.toLowerCase().includes(words));
        const byState = Map.groupBy(found, ({ state }) => state);
        if (chosenState && !byState.has(chosenState)) byState.set(chosenState, []);
        refill(chips, chip("", found.length), [...byState.keys()].sort().map((state) => chip(state, byState.get(state)?.length ?? 0)));

        const rows = (byState.get(chosenState) ?? found).sort(failedFirst);
        const pages = Math.ceil(rows.length / PAGE_ROWS);
        page = Math.max(0, Math.min(page, pages - 1));
        const first = page * PAGE_ROWS, shown = rows.slice(first, first + PAGE_ROWS);
        if (all.size === 0) fill(list, empty("No instances yet", h("a", { href: "#/add" }, "Paste the entry from a server’s README"), " to run the first."));
        else if (rows.length === 0) fill(list, empty("No instance matches", "Try another search, state or workspace."));
        else refill(list, table(["Name", "Workspace", "~Id", "State"], shown.map(toRow)), pages > 1 && h("div", { class: "pager" },
            h("span", {}, `${format.number(first + 1)}–${format.number(first + shown.length)} of ${format.number(rows.length)}`),
            turn("Previous", page - 1, pages), turn("Next", page + 1, pages)));
    }

    const drawSoon = throttle(draw);
    const load = async (/** @type {AbortSignal} */ until) => {
        /** @type {{instances: Summary[], unreachable_hosts?: string[]}} */
        const { instances, unreachable_hosts: silent } = await get("instances", until);
        all = new Map(instances.map((instance) => [instance.instance_id, instance]));
        draw();
        if (silent) throw new Error(`Host ${silent.join(", ")} does not answer, so its instances are missing.`);
    };
    follow("events", signal, load, (lines) => {
        for (const line of lines.filter((text) => text.startsWith("data:"))) {
            const event = JSON.parse(line.slice("data:".length));
            if (event.state === "deleted") all.delete(event.instance_id);
            else all.set(event.instance_id, event);
            drawSoon();
        }
    });

    return [
        h("div", { class: "heading" }, h("h1", {}, "Instances"), h("a", { class: "button primary", href: "#/add" }, "Add a server")),
        hostPlots(signal),
        h("section", { class: "card", "aria-label": "Instances" },
            h("div", { class: "toolbar" }, chips, search, managed.length > 1 && workspace), list),
    ];
}
