// Adding a server from the entry in its README.
import { ApiError, call, get, path } from "./api.js";
import { badge, card, field, fill, form, h, select, toast } from "./dom.js";
import { readEntries } from "./entry.js";

const EXAMPLE = `{
  "mcpServers": {
    "memory": {
      "command": "npx",
      "args": ["-y", "@modelcontextprotocol/server-memory"]
    }
  }
}`;
const LOOKS_SECRET = /token|key|secret|passw|auth|credential/i;
const BLANK = /^$|<[^>]*>|\$\{(?!secret:|user_secret:)|your[_ -]/i;
const REFERENCE = /\$\{(secret|user_secret):/;

/** @param {string} name @param {string} value */
function valueRow(name, value) {
    const blank = BLANK.test(value);
    const input = h("input", { value: blank ? "" : value, placeholder: blank && value, required: blank && value !== "", autocomplete: "off", spellcheck: "false" });
    const secret = h("input", { type: "checkbox", checked: LOOKS_SECRET.test(name) && !REFERENCE.test(value), "aria-label": `Keep ${name} as a secret` });
    (secret.onchange = () => (input.type = secret.checked ? "password" : "text"))();
    return { name, input, secret, element: h("div", { class: "row" }, field(name, input), h("label", { class: "check" }, secret, "Secret")) };
}

/** @param {import("./api.js").Me} me */
function workspaceControl(me) {
    const ids = me.workspaces.filter(({ role }) => role !== "call").map(({ id }) => id);
    if (!me.admin) return [select(ids.map((id) => [id]))];
    return [
        h("input", { list: "workspaces", required: true, value: ids.length > 1 ? "" : (ids[0] ?? "default") }),
        h("datalist", { id: "workspaces" }, ids.map((id) => h("option", { value: id }))),
    ];
}

/**
 * Stores the secrets and creates the instance. If that is refused, they are deleted again.
 * @param {import("./entry.js").Entry} entry @param {ReturnType<typeof valueRow>[]} rows
 * @param {string} name @param {string} workspace @param {object} chosen More fields of its spec.
 */
async function create(entry, rows, name, workspace, chosen) {
    const suffix = Array.from(crypto.getRandomValues(new Uint8Array(3)), (byte) => byte.toString(16).padStart(2, "0")).join("");
    const id = `${name.toLowerCase().match(/[a-z0-9]+/g)?.join("-").slice(0, 40) ?? "server"}-${suffix}`;
    /** @type {Record<string, string>} */
    const values = {};
    const stored = [];
    try {
        for (const { name: key, input: { value }, secret } of rows) {
            values[key] = value;
            if (!secret.checked || !value || REFERENCE.test(value)) continue;
            const secretName = `${id}.${key.replace(/[^\w.-]/g, "_")}`;
            const target = path`workspaces/${workspace}/secrets/${secretName}`;
            await call("PUT", target, { value });
            stored.push(target);
            values[key] = `\${secret:${secretName}}`;
        }
        const json_spec = { ...entry.spec, [entry.spec.url ? "headers" : "environment"]: values, ...chosen };
        await call("POST", "instances", { instance_id: id, name, workspace_id: workspace, json_spec });
    } catch (error) {
        // If only the answer was lost, it exists and needs them.
        const absent = await get(path`instances/${id}`).then(() => false, (why) => why instanceof ApiError && why.status === 404);
        if (absent) await Promise.allSettled(stored.map((target) => call("DELETE", target)));
        throw error;
    }
    return id;
}

/** @param {import("./api.js").Me} me @param {import("./entry.js").Entry} entry @param {boolean} alone */
function entryCard(me, entry, alone) {
    const name = h("input", { value: entry.name, required: true });
    const [workspace, suggestions] = /** @type {HTMLInputElement[]} */ (workspaceControl(me));
    const pin = h("input", { type: "checkbox", checked: true });
    const oauth = h("input", { type: "checkbox", checked: entry.spec.oauth === true });
    const rows = Object.entries(entry.values).map(([key, value]) => valueRow(key, value));

    const add = async () => {
        const chosen = {
            ...(pin.checked && { tools: Object.assign({}, entry.spec.tools, { pin: true }) }),
            oauth: oauth.checked || undefined,
        };
        const href = path`#/instances/${await create(entry, rows, name.value.trim(), workspace.value.trim(), chosen)}`;
        toast(`Added ${name.value}`);
        if (alone && element.isConnected) location.assign(href);
        else fill(element, h("div", { class: "heading" }, h("h2", {}, h("a", { href }, name.value)), badge("added", "good")));
    };
    const element = card(entry.name || "New server", form("Add and start", add,
        h("pre", {}, entry.runs),
        entry.unused.length > 0 && h("p", { class: "notice" }, `Not used: ${entry.unused.join(", ")}.`),
        h("div", { class: "row" }, field("Name", name), field("Workspace", workspace), suggestions),
        rows.map((row) => row.element),
        Boolean(entry.spec.url) && h("label", { class: "check" }, oauth, "It takes OAuth: each person connects their own account"),
        h("label", { class: "check" }, pin, "Pin its tools, so that one which changes waits for approval")));
    return element;
}

/** @param {import("./main.js").Context} context */
export function addPage({ me }) {
    const text = h("textarea", { rows: "10", required: true, spellcheck: "false", autocomplete: "off", placeholder: EXAMPLE });
    const found = h("div", { class: "stack" });
    const read = () => {
        fill(found);
        const entries = readEntries(text.value);
        fill(found, entries.map((entry) => entryCard(me, entry, entries.length === 1))).querySelector("input")?.focus();
    };
    return [
        h("a", { class: "back", href: "#/instances" }, "← Instances"),
        h("h1", {}, "Add a server"),
        h("section", { class: "card" }, form("Continue", read,
            field("The entry from its README", text, "The JSON for Claude, Cursor or VS Code: a command such as npx or uvx, a docker run, or a URL."))),
        found,
    ];
}
