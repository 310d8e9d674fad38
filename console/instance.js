// One instance. Each tab holds at most one stream open.
import { call, follow, get, keep, path } from "./api.js";
import { badge, button, card, confirm, empty, failure, fill, h, refill, table, throttle, time, toast } from "./dom.js";
import * as format from "./format.js";
import { pinsTab } from "./pins.js";
import { instancePlots, record, SAMPLE_MS } from "./traffic.js";

const RECORDS_MAX = 5000;
const ROWS_MAX = 25;
const LOG_LINES_MAX = 2000;

/** @typedef {import("./api.js").Instance} Instance */
/** @typedef {import("./api.js").AuditRecord} AuditRecord */
/**
 * `updates` fires "update" whenever `instance` has been read again.
 * @typedef {{instance: Instance, url: string, signal: AbortSignal, updates: EventTarget,
 *     reload: () => Promise<void>}} View
 */

/**
 * Calls `draw` with the instance's last audit records that match, oldest first, as they come.
 * @param {View} view @param {string} filter @param {(records: AuditRecord[]) => void} draw
 */
function followAudit({ instance, signal }, filter, draw) {
    /** @type {string[]} */
    let kept = [];
    const drawSoon = throttle(() => draw(kept.map((line) => JSON.parse(line)).filter(({ type }) => type !== "lost")));
    const take = (/** @type {string[]} */ lines) => {
        kept = kept.concat(lines.filter(Boolean)).slice(-RECORDS_MAX);
        drawSoon();
    };
    follow(`${path`audit?instance=${instance.instance_id}`}&${filter}&tail=${RECORDS_MAX}&follow=1`, signal, () => take((kept = [])), take);
}

/** @param {View} view */
function activityTab(view) {
    const plots = h("div", { class: "plots" });
    const recent = h("div", {}, empty("Loading…"));
    /** @type {import("./traffic.js").Sample[]} */
    const samples = [];
    /** @type {AuditRecord[]} */
    let calls = [];

    const drawPlots = () => {
        calls = calls.filter((c) => Date.parse(c.time) > Date.now() - 3_600_000);
        fill(plots, instancePlots(calls, calls.length < RECORDS_MAX ? "last hour" : `last ${format.number(RECORDS_MAX)}`, samples));
    };
    view.updates.addEventListener("update", () => {
        record(samples, { time: Date.now(), memory: view.instance.usage?.memory_bytes });
        drawPlots();
    });
    followAudit(view, "type=call&since=1h", (records) => {
        calls = records;
        drawPlots();
        const rows = records.slice(-ROWS_MAX).reverse().map((c) => [
            time(c.time),
            [h("code", {}, c.tool ?? c.method ?? "–"), c.message && h("small", { class: "reason" }, c.message)],
            c.user ?? c.token,
            format.duration((c.duration_us ?? 0) / 1000),
            badge(c.outcome),
        ]);
        fill(recent, rows.length > 0 ? table(["Time", "Call", "~Caller", "~Took", "Outcome"], rows)
            : empty("No calls in the last hour", "They appear here as the audit log records them."));
    });
    drawPlots();
    return [plots, card("Recent calls", recent)];
}

/** @param {View} view */
function logsTab({ url, signal }) {
    const log = h("pre", { class: "log", tabindex: "0", role: "log", "aria-label": "Log" });
    const take = (/** @type {string[]} */ lines) => {
        const atEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
        log.append(...lines.slice(-LOG_LINES_MAX).map((line) => h("div", {}, line)));
        while (log.childElementCount > LOG_LINES_MAX) log.firstElementChild?.remove();
        if (atEnd) log.scrollTop = log.scrollHeight;
    };
    follow(`${url}/logs?tail=500&timestamps=1&follow=1`, signal, () => fill(log), take);
    return [card("Log", log)];
}

/** @param {View} view */
function networkTab(view) {
    const list = h("div", {}, empty("Loading…"));
    followAudit(view, "type=connection&outcome=denied&since=7d", (records) => {
        const groups = Map.groupBy(records.reverse(), ({ host, address, port }) => [host ?? address, port].filter(Boolean).join(":"));
        const rows = [...groups].slice(0, 4 * ROWS_MAX).map(([place, tries]) =>
            [[h("code", {}, place), h("small", { class: "reason" }, tries[0].reason)], format.number(tries.length), time(tries[0].time)]);
        fill(list, rows.length > 0 ? table(["Destination", "Tries", "Last"], rows)
            : empty("Nothing was denied in the last week", "What the egress policy stops appears here."));
    });
    return [card("Denied connections", list)];
}

/** @param {View} view */
async function revisionsTab(view) {
    const list = h("div");
    const rollBack = async (/** @type {number} */ revision) => {
        if (!(await confirm(`Roll back to revision ${revision}?`, "Its spec, image and package come back. Files and secrets stay as they are.", "Roll back"))) return;
        await call("POST", `${view.url}/rollback`, { revision });
        toast(`Rolled back to revision ${revision}`);
        await Promise.all([draw(), view.reload()]);
    };
    const draw = async () => {
        /** @type {{revisions: {revision: number, current: boolean, created_at: string, image?: string, package?: string, changed?: string[]}[]}} */
        const { revisions } = await get(`${view.url}/history`, view.signal);
        fill(list, table(["Revision", "~Made", "~Runs", "Changed", "Status"], revisions.map((r) => [
            r.revision, time(r.created_at), h("code", {}, r.package || r.image || "–"), r.changed?.join(", ") || "–",
            r.current ? badge("current") : button("Roll back", () => rollBack(r.revision), { "aria-label": `Roll back to revision ${r.revision}` }),
        ])));
    };
    await draw();
    return [card("Revisions", list)];
}

/** @type {Record<string, (view: View) => Node[] | Promise<Node[]>>} */
const TABS = { activity: activityTab, logs: logsTab, tools: pinsTab, network: networkTab, revisions: revisionsTab };

/** @param {Instance} instance */
function facts({ workspace_id, image, json_spec: spec, mcp, restarts, revision }) {
    const runs = spec.url ?? (image || [spec.command, spec.args].flat().join(" "));
    return Object.entries({
        "Workspace": workspace_id,
        "Calls in flight": mcp?.calls ?? 0,
        "Sessions": mcp?.sessions ?? 0,
        "Restarts": restarts,
        "Revision": revision,
        "Runs": h("code", { title: runs.slice(0, 500) }, runs.slice(0, 200)),
    }).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
}

/** @param {View} view */
function controls(view) {
    const act = (/** @type {string} */ verb, /** @type {string} */ done) => async () => {
        await call("POST", `${view.url}/${verb}`).finally(view.reload);
        toast(`${done} ${view.instance.name}`);
    };
    const stop = async () => {
        if (await confirm(`Stop ${view.instance.name}?`, "Calls in flight finish, and new ones fail until it is started. Its files are kept.", "Stop"))
            await act("stop", "Stopped")();
    };
    return view.instance.state === "stopped"
        ? [button("Start", act("start", "Started"), { class: "primary", "data-key": "power" })]
        : [button("Restart", act("restart", "Restarted")), button("Stop", stop, { class: "danger", "data-key": "power" })];
}

/** @param {import("./main.js").Context} context @param {string} id */
export async function instancePage({ signal }, id, tab = "activity") {
    if (!Object.hasOwn(TABS, tab)) throw new Error("An instance has no such tab.");
    const url = path`instances/${id}`;
    const state = h("span", { role: "status" }), actions = h("div", { class: "actions" });
    const problem = h("div"), list = h("dl", { class: "facts" });
    /** @type {View} */
    const view = { url, signal, instance: await get(url, signal), updates: new EventTarget(), reload };

    /** Draws what differs, so that a poll takes no focus and repeats no alert. @param {Instance} [old] */
    function draw(old) {
        const now = view.instance;
        if (now.state !== old?.state) fill(state, badge(now.state));
        if (now.error !== old?.error) fill(problem, now.error && failure(now.error));
        if (!old || (now.state === "stopped") !== (old.state === "stopped")) refill(actions, controls(view));
        if (!old || JSON.stringify(now) !== JSON.stringify(old)) fill(list, facts(now));
    }

    async function reload() {
        const fresh = await get(url, signal), old = view.instance;
        view.instance = fresh;
        draw(old);
        view.updates.dispatchEvent(new Event("update"));
    }

    draw();
    const content = await TABS[tab](view);
    keep(signal, SAMPLE_MS, reload);
    return [
        h("a", { class: "back", href: "#/instances" }, "← Instances"),
        h("div", { class: "heading" }, h("h1", {}, view.instance.name), state, actions),
        problem,
        list,
        h("nav", { class: "tabs", "aria-label": "Instance" }, Object.keys(TABS).map((name) =>
            h("a", { href: `#/${url}/${name}`, "aria-current": name === tab && "page", "data-key": `tab ${name}` }, name))),
        ...content,
    ];
}
