import assert from "node:assert/strict";
import { confirm, follow, look, press, scene, see, site, test } from "./support.mjs";

async function join(page, id) {
    await site.api("PUT", `/workspaces/${id}`, { members: [`user:${id}@example.com`] });
    await site.create(id, id, { type: "remote", url: `${scene.hosted}/${id}/mcp`, oauth: true }, "Tracker");
    const token = await site.token({ user: `${id}@example.com` });
    await site.open(page, "/", token);
    await see(page, "It needs your account");
    return token;
}

const control = async (page, id, data) => (await page.request.post(`${scene.hosted}/control/${id}`, { data })).json();

test("a person connects an account, keeps it through a refresh, and disconnects", async (page) => {
    const token = await join(page, "tracker");
    await look(page, "account-missing");
    await press(page, "Connect");
    await page.getByPlaceholder("login").fill("one");
    await page.getByPlaceholder("password").fill("-");
    await page.keyboard.press("Enter");
    await press(page, "Continue");
    await see(page, "Connected Tracker");
    assert.equal(page.url(), `${site.url}/console/#/me`);
    await page.getByText("ready", { exact: true }).waitFor();
    await page.getByText("Tools").click();
    await see(page, "Names the account");
    await look(page, "account-connected");

    const request = { jsonrpc: "2.0", id: 1, method: "tools/call", params: { name: "whoami" } };
    const ask = async () => (await site.send("POST", "/mcp/tracker/mcp", request, token)).text();
    await control(page, "tracker", { revoke: "token" });
    for (const end = Date.now() + scene.timeoutMs; !(await ask()).includes('"one '); ) assert(Date.now() < end);
    assert.equal((await control(page, "tracker", {})).issued.at(-1).grant, "refresh_token");

    await press(page, "Disconnect");
    await confirm(page, "Disconnect");
    await see(page, "It needs your account");
    assert.match(await ask(), /connect it at/);
});

test("a manager adds a hosted server that takes OAuth", async (page) => {
    await site.api("PUT", "/workspaces/planning", { managers: ["user:planner@example.com"] });
    await site.open(page, "/add", await site.token({ user: "planner@example.com", role: "manage" }));
    await page.getByLabel("The entry from its README").fill(JSON.stringify({ Board: { url: `${scene.hosted}/planning/mcp` } }));
    await press(page, "Continue");
    await page.getByLabel("It takes OAuth").check();
    await look(page, "add-hosted");
    await press(page, "Add and start");
    await page.getByRole("heading", { name: "Board", level: 1 }).waitFor();
    await follow(page, "My servers");
    await see(page, "It needs your account");
});

test("a refusal, a stranger's link and a broken remote connect nothing", async (page) => {
    await join(page, "refusing");
    await press(page, "Connect");
    await follow(page, "[ Cancel ]");
    await see(page, "Your account was not connected");

    await page.goto(`${site.url}/console/callback/refusing?state=theirs&error=Call+this+number`);
    await see(page, "not begun in this tab");

    await control(page, "refusing", { resource: { authorization_servers: [] } });
    await press(page, "Connect");
    await see(page, "names no authorization server");
    await look(page, "account-failed");
});
