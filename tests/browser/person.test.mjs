import assert from "node:assert/strict";
import { clipboard, confirm, look, MARKUP, press, row, scene, see, site, test } from "./support.mjs";

const server = (page, name) => page.getByRole("region", { name });

async function join(page, workspace, user) {
    await site.api("PUT", `/workspaces/${workspace}`, { members: [`user:${user}`] });
    const token = await site.token({ user, name: "Welcome" });
    await site.open(page, "/", token);
    return token;
}

test("a person sees their servers and tools as text, and no others", async (page) => {
    const access = [{ who: "user:ana@example.com", tools: ["read_*"] }];
    await site.create("design", "files", { ...scene.specs.pliable, sessions: "shared", access }, "Files");
    await site.create("design", "closed", { ...scene.specs.example, access: [] });
    await site.create("design", "paused", scene.specs.example, "Paused");
    await site.api("POST", "/instances/paused/stop");
    const tools = ["read_page", "delete_page"].map((name) => ({ name, description: `Reads ${MARKUP}`, inputSchema: { type: "object" } }));
    await (await site.connect("files"))("fixture/offer", { tools });
    const token = await join(page, "design", "ana@example.com");

    await server(page, "Files").getByText("Tools").click();
    await see(server(page, "Files"), `Reads ${MARKUP}`);
    await server(page, "Paused").getByText("Tools").click();
    await see(server(page, "Paused").getByRole("alert"), "stopped");
    assert.doesNotMatch(await page.locator("body").innerText(), /delete_page|closed|Instances/);
    assert.equal((await site.api("GET", "/me/tokens", undefined, token)).total, 1);
    await look(page, "person");

    await page.goto(`${site.url}/console/#/instances`);
    await see(page, "not for your role");
});

test("a person makes a token, copies their entry, and revokes the token", async (page) => {
    await join(page, "newcomers", "ben@example.com");
    await see(page, "You have no servers yet");
    await look(page, "person-empty");

    await page.getByLabel("Token name").fill("Laptop");
    await page.getByLabel("Lasts").selectOption("7d");
    await press(page, "Make a token");
    await press(page, "Copy the token");
    await see(page, "Copied the token");
    const token = await clipboard(page);
    const { user, expires_at } = await site.api("GET", "/me", undefined, token);
    assert.deepEqual([user, Math.round((Date.parse(expires_at) - Date.now()) / 86_400_000)], ["ben@example.com", 7]);

    await page.getByLabel("Client").selectOption("VS Code");
    await press(page, "Copy the entry");
    await see(page, "Copied the entry");
    const entry = { type: "http", url: `${site.url}/mcp`, headers: { Authorization: `Bearer ${token}` } };
    assert.deepEqual(JSON.parse(await clipboard(page)), { servers: { bulkhead: entry } });
    await look(page, "person-token");

    await press(page, "Revoke Laptop");
    await confirm(page, "Revoke");
    await row(page, "Laptop").waitFor({ state: "detached" });
    assert.equal((await site.send("GET", "/me", undefined, token)).status, 401);
    assert(!(await page.content()).includes(token));

    await press(page, "Revoke Welcome");
    await see(page.getByRole("dialog"), "will be signed out");
    await confirm(page, "Revoke");
    await see(page, "Your sign-in has ended");
});

test("a person gives a key, agrees to a change, and disconnects", async (page) => {
    const spec = (hosts) => ({
        ...scene.specs.shell, egress: ["api.example:443", "files.example:443"],
        environment: { BOUND: "${user_secret:CRM_KEY}", PLAIN: "${user_secret:REGION}" },
        user_secrets: { CRM_KEY: { description: `From your profile ${MARKUP}`, hosts } },
    });
    await site.create("sales", "crm", spec(["api.example"]), "CRM");
    const token = await join(page, "sales", "cal@example.com");
    const crm = server(page, "CRM");
    const call = async () => JSON.stringify(await (await site.connect("crm", token))("tools/call",
        { name: "sh", arguments: { script: "echo $BOUND $PLAIN" } }).catch(String));

    await see(crm, "needs you");
    await see(crm, "is sent only to api.example");
    await see(crm, "is handed to the server");
    await look(page, "key-missing");
    await crm.getByLabel("REGION").fill(" north-west ");
    await crm.getByLabel("CRM_KEY").fill("key-of-cal-0123456789");
    await page.keyboard.press("Enter");
    await crm.getByRole("button", { name: "Disconnect" }).waitFor();
    await press(crm, "Connect");
    await see(crm, "ready");
    await crm.getByText("Tools").click();
    await crm.getByText("sh", { exact: true }).waitFor();
    await look(page, "key-set");
    assert.match(await call(), / north-west\\\\n/);
    assert.doesNotMatch((await call()) + (await page.content()), /key-of-cal/);

    await site.api("PUT", "/instances/crm", { json_spec: spec(["files.example"]) });
    await page.reload();
    await see(crm, "is sent only to files.example");
    await look(page, "key-suspended");
    await site.api("PUT", "/instances/crm", { json_spec: spec(["api.example", "files.example"]) });
    const agree = crm.getByRole("button", { name: "Agree" });
    await agree.first().click();
    await see(page, "has changed since you looked");
    await see(crm, /api.example\S*, files.example\S*\. The server never/);
    for (const left of [1, 0]) {
        await agree.first().click();
        await agree.nth(left).waitFor({ state: "detached" });
    }
    await see(crm, "ready");

    await crm.getByRole("button", { name: "Disconnect" }).first().click();
    await confirm(page, "Disconnect");
    await see(crm, "needs you");
    assert.deepEqual((await site.api("GET", "/me", undefined, token)).servers[0].lacks, ["CRM_KEY"]);
});

test("a person sees why their sandbox does not start", async (page) => {
    const args = ["-c", `echo '${MARKUP}' >&2; exit 1`];
    await site.create("unlucky", "picky", { command: "sh", args, environment: { KEY: "${user_secret:KEY}" } }, "Picky");
    await join(page, "unlucky", "dee@example.com");
    await page.getByLabel("KEY", { exact: true }).fill("a-wrong-key");
    await press(page, "Connect");
    await see(server(page, "Picky").getByRole("alert"), MARKUP);
    await look(page, "key-failed");
});
