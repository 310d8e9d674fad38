// The frame, and which page a location means. A page's work ends when its signal aborts.
import { finishConnecting } from "./account.js";
import { addPage } from "./add.js";
import { ApiError, call, get, troubles } from "./api.js";
import { button, empty, failure, fill, h, messageOf, toasts } from "./dom.js";
import { instancePage } from "./instance.js";
import { instancesPage } from "./instances.js";
import { personPage } from "./person.js";
import { finishSignIn, signInPage } from "./session.js";

/** @typedef {{site: import("./api.js").Site, me: import("./api.js").Me, signal: AbortSignal}} Context */

const main = h("main", { tabindex: "-1" });
const nav = h("nav", { "aria-label": "Pages" });
const trouble = h("div", { class: "trouble", role: "status" });
let visit = new AbortController();
/** @type {import("./api.js").Site} */
let site;
/** @type {import("./api.js").Me | null} */
let me = null;

/** @param {import("./api.js").Me} caller */
const operates = (caller) => caller.admin || caller.workspaces.some(({ role }) => role === "manage");

/** @param {Context} context @param {string[]} route */
async function open(context, [page, id, tab]) {
    if (page === "me") return personPage(context);
    if (page === "add" && operates(context.me)) return addPage(context);
    if (page === "instances" && operates(context.me))
        return id ? instancePage(context, decodeURIComponent(id), tab) : instancesPage(context);
    throw new Error("There is no such page, or it is not for your role.");
}

async function show() {
    if (!me) return;
    visit.abort();
    const { signal } = (visit = new AbortController());
    const route = location.hash.split("/").slice(1);
    // A call that lacks a key sends its person here, manager or not.
    route[0] ||= operates(me) && !(me.user && me.servers.some(({ lacks }) => lacks.length > 0)) ? "instances" : "me";

    const links = operates(me) ? [["instances", "Instances"], ["me", "My servers"]] : [];
    fill(nav, links.map(([page, label]) =>
        h("a", { href: `#/${page}`, "aria-current": (page === "me") === (route[0] === "me") && "page" }, label)));
    const key = document.activeElement?.getAttribute("data-key");
    main.inert = true;
    const page = await open({ site, me, signal }, route).catch((error) => [
        h("h1", {}, "This page cannot be shown"), failure(error),
        h("div", { class: "actions" }, button("Try again", show), h("a", { class: "button", href: "#/" }, "Go to the start")),
    ]);
    if (signal.aborted) return;
    main.inert = false;
    fill(main, page);
    document.title = `${main.querySelector("h1")?.textContent} · Bulkhead`;
    const successor = key && main.querySelector(`[data-key="${CSS.escape(key)}"]`);
    if (!successor) scrollTo(0, 0);
    (successor instanceof HTMLElement ? successor : main).focus({ preventScroll: true });
}

/** @param {unknown} [problem] */
function leave(problem) {
    me = null;
    visit.abort();
    document.title = "Sign in · Bulkhead";
    fill(document.body, signInPage(site, problem, enter), fill(toasts));
    document.querySelector("input")?.focus();
}

async function signOut() {
    await call("DELETE", "console/session");
    location.replace(location.pathname); // so that nothing of this person stays in memory
}

async function enter() {
    const caller = (me = /** @type {import("./api.js").Me} */ (await get("me")));
    const home = h("a", { class: "brand", href: "#/" }, h("img", { src: "icon.svg", alt: "", width: "24", height: "24" }), "Bulkhead");
    const who = caller.name === caller.id ? `token ${caller.name}` : caller.name;
    const bar = h("div", {}, home, nav, h("span", { class: "who" }, who), button("Sign out", signOut, { class: "quiet" }));
    fill(document.body, h("header", {}, bar), trouble, fill(main), toasts);
    await finishConnecting();
    await show();
}

async function start() {
    site = await get("console/site");
    let expected = true; // a stranger's 401 is no failure
    try {
        expected = !(await finishSignIn());
        await enter();
    } catch (error) {
        leave(expected && error instanceof ApiError && error.status === 401 ? null : error);
    }
}

addEventListener("hashchange", show);
addEventListener("signed-out", () => me && leave("Your sign-in has ended."));
addEventListener("trouble", () => {
    const [first] = troubles.values();
    fill(trouble, Boolean(first) && `Not live, and trying again: ${messageOf(first)}`);
});
start().catch((error) => fill(document.body, h("main", {}, empty("The console cannot start", messageOf(error)))));
