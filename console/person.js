// A person's page: their servers, the entry for their client, and their tokens.
import { accountPanel } from "./account.js";
import { call, get, path } from "./api.js";
import { badge, button, card, confirm, copyable, empty, failure, field, fill, form, h, select, table, time, toast } from "./dom.js";
import * as format from "./format.js";
import { listTools, ownsTokens } from "./mcp.js";
import { secretPanel } from "./secrets.js";

const SERVERS_SHOWN = 30;
const STARTING = ["validating", "pulling", "installing", "starting", "restarting"];

/** @typedef {import("./main.js").Context} Context */
/** @typedef {import("./api.js").Server} Server */
/** @typedef {{id: string, name: string, expired: boolean, expires_at?: string, last_used_at?: string}} Token */

/** @param {unknown} value */
const toJson = (value) => JSON.stringify(value, null, 2);

/** @type {Record<string, (url: string, headers?: {Authorization: string}) => string>} */
const CLIENTS = {
    "Cursor, and most others": (url, headers) => toJson({ mcpServers: { bulkhead: { type: "http", url, headers } } }),
    "VS Code": (url, headers) => toJson({ servers: { bulkhead: { type: "http", url, headers } } }),
    "Claude Code": (url, headers) =>
        `claude mcp add --transport http bulkhead ${url}${headers ? ` --header "Authorization: ${headers.Authorization}"` : ""}`,
};

/** @param {Context} context */
function clientCard({ site }) {
    const url = `${site.public_url}/mcp`;
    const client = select(Object.keys(CLIENTS).map((name) => [name]), { onchange: () => draw() });
    const entry = h("div", { class: "stack" });
    let token = "";

    function draw() {
        const headers = token || !site.provider ? { Authorization: `Bearer ${token || "TOKEN"}` } : undefined;
        fill(entry, copyable(CLIENTS[client.value](url, headers), "the entry"), h("small", {},
            token ? "It holds your new token." : site.provider ? "Your client will ask you to sign in." : "Put a token in place of TOKEN."));
    }

    draw();
    return {
        element: card("Connect your client", h("p", { class: "muted" }, "One URL has all your servers."),
            copyable(url, "the URL"), field("Client", client), entry),
        /** @param {string} secret */
        useToken(secret) {
            token = secret;
            draw();
        },
    };
}

/** @param {Context} context @param {(secret: string) => void} useToken */
async function tokensCard({ me }, useToken) {
    const name = h("input", { required: true, maxlength: "64", placeholder: "Laptop", autocomplete: "off" });
    const life = select([["90d", "90 days"], ["7d", "7 days"], ["30d", "30 days"], ["365d", "A year"]]);
    const fresh = h("div", { class: "stack" }), list = h("div");
    let freshId = "";

    async function make() {
        const { id, token } = await call("POST", "me/tokens", { name: name.value, expires_in: life.value });
        [freshId, name.value] = [id, ""];
        fill(fresh, h("p", { class: "notice", role: "status" }, "Copy your token now. It is not shown again."), copyable(token, "the token"));
        useToken(token);
        await draw();
    }

    /** @param {Token} token */
    async function revoke(token) {
        const inUse = token.id === me.id;
        const text = `${inUse ? "You signed in with it, and will be signed out. " : ""}A client that uses it is cut off at once.`;
        if (!(await confirm(`Revoke ${token.name}?`, text, "Revoke"))) return;
        await call("DELETE", path`me/tokens/${token.id}`);
        if (inUse) return dispatchEvent(new Event("signed-out"));
        toast(`Revoked ${token.name}`);
        if (token.id === freshId) {
            fill(fresh);
            useToken("");
        }
        await draw();
        name.focus();
    }

    async function draw() {
        /** @type {{tokens: Token[]}} */
        const { tokens } = await get("me/tokens");
        fill(list, tokens.length > 0 && table(["Name", "Expires", "Revoke"], tokens.map((token) => [
            [token.name, h("small", { class: "reason" }, token.last_used_at ? `used ${format.moment(token.last_used_at)}` : "never used")],
            token.expired ? badge("expired") : token.expires_at ? time(token.expires_at) : "never",
            button("Revoke", () => revoke(token), { class: "danger", "aria-label": `Revoke ${token.name}` }),
        ])));
    }

    await draw();
    return card("Personal tokens", h("p", { class: "muted" }, "For a client that cannot sign in."), list, fresh,
        form("Make a token", make, h("div", { class: "row" }, field("Token name", name), field("Lasts", life))));
}

/** @param {Context} context @param {Server} server */
function toolList(context, server) {
    const content = h("div");
    const element = h("details", {}, h("summary", {}, "Tools"), content);
    element.ontoggle = async () => {
        if (!element.open || content.querySelector("dl")) return;
        fill(content, h("p", { class: "muted" }, "Asking the server…"));
        try {
            const tools = await listTools(context, server);
            fill(content, tools.length === 0 ? h("p", { class: "muted" }, "It offers you no tools.")
                : h("dl", { class: "tools" }, tools.flatMap(({ name, description }) =>
                    [h("dt", {}, h("code", {}, String(name))), h("dd", {}, typeof description === "string" && description)])));
        } catch (error) {
            fill(content, failure(error));
        }
    };
    return element;
}

/** A server that is idle wakes for a call, so to its user it is ready. @param {Server} server */
function readiness({ state, own_state = state, lacks }) {
    if (state !== "stopped" && lacks.length > 0) return badge("needs you", "busy");
    return badge(["running", "dozing", "sleeping"].includes(own_state) ? "ready" : own_state);
}

/** @param {Context} context @param {Server} server Kept up to date in place. */
function serverCard(context, server) {
    const element = h("section", { class: "card", "aria-label": server.name, tabindex: "-1" });

    function draw() {
        const typed = new Map([...element.querySelectorAll("input")].map(({ name, value }) => [name, value]));
        const needs = context.me.user ? server.secrets.map((secret) =>
            (secret.oauth ? accountPanel(context.site, server, secret, reload) : secretPanel(server, secret, reload)))
            : server.lacks.length > 0 && h("p", { class: "muted" }, "It takes each person’s own key, and this token is nobody’s.");
        fill(element, h("div", { class: "heading" }, h("h2", {}, server.name), h("small", {}, server.workspace_id), readiness(server)),
            server.own_error && failure(server.own_error), needs, server.lacks.length === 0 && toolList(context, server));
        for (const input of element.querySelectorAll("input")) input.value = typed.get(input.name) ?? "";
    }

    /** Goes on while the person's sandbox starts, so that they see if it fails. */
    async function reload() {
        /** @type {import("./api.js").Me} */
        const { servers } = await get("me", context.signal);
        const fresh = servers.find(({ instance_id }) => instance_id === server.instance_id);
        if (!fresh) return element.remove();
        const before = JSON.stringify(server), focused = element.contains(document.activeElement);
        if (JSON.stringify(Object.assign(server, { own_state: undefined, own_error: undefined }, fresh)) !== before) draw();
        if (focused && !element.contains(document.activeElement)) element.focus();
        watch();
    }

    function watch() {
        if (STARTING.includes(server.own_state ?? "")) setTimeout(() => reload().catch(() => {}), 1000);
    }

    draw();
    watch();
    return element;
}

/** @param {Context} context @param {Server[]} servers */
function serverList(context, servers) {
    const search = h("input", { type: "search", placeholder: "Search your servers", "aria-label": "Search", oninput: () => draw() });
    const list = h("div", { class: "stack" });

    function draw() {
        const found = servers.filter(({ name }) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
        const more = found.length - SERVERS_SHOWN;
        fill(list, found.slice(0, SERVERS_SHOWN).map((server) => serverCard(context, server)),
            more > 0 && h("p", { class: "muted" }, `Search to find the other ${format.count(more, "server")}.`),
            found.length === 0 && h("section", { class: "card" }, servers.length > 0 ? empty("No server matches", "Try another search.")
                : empty("You have no servers yet", "They appear here once you are in a team that has some.")));
    }

    draw();
    return h("div", { class: "stack" }, servers.length > 8 && search, list);
}

/** @param {Context} context */
export async function personPage(context) {
    /** @type {import("./api.js").Me} */
    const { servers } = await get("me", context.signal);
    const rank = (/** @type {Server} */ server) => Number(server.lacks.length === 0);
    servers.sort((a, b) => rank(a) - rank(b) || a.name.localeCompare(b.name));

    const client = clientCard(context);
    const tokens = ownsTokens(context) && (await tokensCard(context, client.useToken));
    return [
        h("h1", {}, "My servers"),
        h("div", { class: "columns" }, serverList(context, servers), h("div", { class: "stack" }, client.element, tokens)),
    ];
}
