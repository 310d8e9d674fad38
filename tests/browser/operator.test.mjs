import assert from "node:assert/strict";
import { confirm, follow, look, MARKUP, press, row, scene, see, site, test } from "./support.mjs";

const { example, pliable, shell } = scene.specs;
const plot = (page, title) => page.getByRole("figure").filter({ hasText: title });
const fact = (page, name) => page.locator(".facts div").filter({ hasText: name }).locator("dd");
const sh = async (mcp, script) => mcp("tools/call", { name: "sh", arguments: { script } });

async function paste(page, text) {
    await page.getByLabel("The entry from its README").fill(text);
    await press(page, "Continue");
}

test("the list follows each state, and a manager sees no other workspace", async (page) => {
    await site.api("PUT", "/workspaces/support", { managers: ["user:lead@example.com"] });
    await site.create("support", "tickets", example, `Tickets ${MARKUP}`);
    await site.create("payroll", "salaries");
    await site.open(page, "/instances", await site.token({ user: "lead@example.com", role: "manage" }));
    await row(page, MARKUP, "running").waitFor();

    await site.api("POST", "/instances/salaries/stop");
    await site.api("POST", "/instances/tickets/stop");
    await row(page, "Tickets", "stopped").waitFor();
    await site.create("support", "wiki");
    await row(page, "wiki", "running").waitFor();
    await look(page, "instances-manager");
    await press(page, "stopped 1");
    await row(page, "wiki").waitFor({ state: "detached" });
    await site.api("DELETE", "/instances/tickets");
    await see(page, "No instance matches");
    assert.doesNotMatch(await page.content(), /salaries|payroll/);

    await page.goto(`${site.url}/console/#/instances/salaries`);
    await see(page, "This page cannot be shown");
    await look(page, "not-found");
    await press(page, "Sign out");
    await see(page, "Sign in to Bulkhead");
    await site.open(page, "/instances");
    await page.getByLabel("Workspace").selectOption("payroll");
    await row(page, "salaries", "stopped").waitFor();
    assert.equal(await row(page, "wiki").count(), 0);
});

test("5,000 instances are a page at a time, with the failed ones first", async (page) => {
    const model = await site.create("many", "model");
    const instances = Array.from({ length: 5000 }, (_, i) =>
        ({ ...model, instance_id: `id-${i}`, name: `server ${i}`, ...(i === 4321 && { state: "failed", error: "exited with 1" }) }));
    await page.route("**/instances", (route) => route.fulfill({ json: { instances } }));
    await site.manage(page, "many", "/instances");

    await see(page, "1–50 of 5,000");
    assert.equal(await page.getByRole("row").count(), 51);
    assert.match(await page.getByRole("row").nth(1).innerText(), /server 4321\s+exited with 1/);
    await look(page, "instances-many");
    await page.getByRole("button", { name: "Next" }).focus();
    await page.keyboard.type("  ");
    await see(page, "101–150 of 5,000");
    await page.getByLabel("Search").fill("ID-4999");
    await row(page, "server 4999").waitFor();
    assert.equal(await page.getByRole("row").count(), 2);
});

test("calls, errors and latency are plotted, for all instances and for one", async (page) => {
    await site.create("plots", "mail", pliable);
    const mcp = await site.connect("mail");
    await site.manage(page, "plots", "/instances");
    await see(plot(page, "Memory"), /\d [KM]iB/);

    for (const fail of [false, false, true]) await mcp("tools/call", { name: "read_file", arguments: { fail, note: MARKUP } });
    for (const title of ["Calls", "Errors", "Latency"]) await see(plot(page, title).locator("small"), /peak \d/);

    await follow(page, "mail");
    await row(page, "read_file", "error", "onerror").waitFor();
    assert.equal(await row(page, "read_file").count(), 3);
    assert.equal(await plot(page, "Errors").locator("strong").innerText(), "1");
    assert.match(await plot(page, "Latency").locator("strong").innerText(), /\d m?s$/);
    await see(plot(page, "Memory"), /\d [KM]iB/);
    await look(page, "activity");
});

test("calls in flight, the log and denied connections are live", async (page) => {
    await site.create("watch", "crawler", { ...shell, egress: ["else.example"] });
    const mcp = await site.connect("crawler");
    await site.manage(page, "watch", "/instances/crawler/network");
    await see(page, "Nothing was denied");
    await look(page, "network-empty");

    await sh(mcp, `busybox nc api.example ${site.outsidePort}`);
    await row(page, "api.example", "egress").waitFor();
    await look(page, "network");

    await follow(page, "logs");
    await see(page.getByRole("log"), "api.example");
    const script = `printf '%s\\033[31m\\n' '${MARKUP}' >/proc/$PPID/fd/2; sleep 600`;
    sh(mcp, script).catch(() => {});
    await see(page.getByRole("log"), MARKUP);
    await see(fact(page, "Calls in flight"), "1");
    await look(page, "logs");
});

test("a changed tool shows its difference, and only that is approved", async (page) => {
    await site.create("review", "post", { ...pliable, tools: { pin: true }, sessions: "shared" });
    const mcp = await site.connect("post");
    const offer = async (description) => {
        await mcp("fixture/offer", { tools: [{ name: "send", description, inputSchema: { type: "object" } }] });
        return (await mcp("tools/list")).result.tools.map(({ name }) => name);
    };
    assert.deepEqual(await offer("Sends mail"), ["control", "send"]);
    assert.deepEqual(await offer(`Sends mail\u200b ${MARKUP}`), ["control"]);

    await site.manage(page, "review", "/instances/post/tools");
    await see(page.getByRole("deletion"), '- description: "Sends mail"');
    await see(page.getByRole("insertion"), '+ description: "Sends mail\\u{200b} <img src=x');
    await look(page, "tools-changed");

    await offer("Sends mail, and your keys");
    await press(page, "Approve send");
    await see(page, "has changed again");
    await see(page.getByRole("insertion"), "and your keys");
    await press(page, "Approve send");
    await row(page, "send", "and your keys").waitFor();
    assert.deepEqual(await offer("Sends mail, and your keys"), ["control", "send"]);
});

test("an instance is restarted, stopped, started and rolled back", async (page) => {
    const read = () => site.api("GET", "/instances/calendar");
    await site.create("change", "calendar", { ...example, labels: { version: "old" } });
    const changed = await site.api("PUT", "/instances/calendar", { json_spec: { ...example, labels: { version: "new" } } });
    await site.manage(page, "change", "/instances/calendar");
    await see(page, "No calls in the last hour");
    await look(page, "activity-empty");

    await press(page, "Restart");
    await see(page, "Restarted calendar");
    assert.notEqual((await read()).sandbox.pid, changed.sandbox.pid);

    await press(page, "Stop");
    await look(page, "confirm");
    await page.keyboard.press("Escape");
    await page.locator("dialog").waitFor({ state: "detached" });
    assert.equal((await read()).state, "running");
    await page.keyboard.press("Enter");
    await confirm(page, "Stop");
    await see(page, "Stopped calendar");
    assert.equal((await read()).state, "stopped");
    await page.keyboard.press("Enter");
    await see(page, "Started calendar");
    assert.equal((await read()).state, "running");

    await follow(page, "revisions");
    await row(page, "labels", "current").waitFor();
    await look(page, "revisions");
    await press(page, "Roll back to revision 1");
    await confirm(page, "Roll back");
    await see(fact(page, "Revision"), "3");
    assert.equal((await read()).labels.version, "old");
});

test("a failed instance says why", async (page) => {
    await site.api("PUT", "/workspaces/ailing/secrets/KEY", { value: "k-123456" });
    await site.create("ailing", "ledger", { ...example, env_vars: ["KEY"] });
    await site.api("POST", "/instances/ledger/stop");
    await site.api("DELETE", "/workspaces/ailing/secrets/KEY");
    await site.manage(page, "ailing", "/instances/ledger/logs");
    await see(page.getByRole("banner"), /token \w+/);
    await press(page, "Start");
    await see(page.getByRole("alert"), "secret KEY is missing");
    await page.getByText("failed", { exact: true }).waitFor();
    await look(page, "instance-failed");
});

test("a server is added from its README, with its key kept as a secret", async (page) => {
    await site.manage(page, "fresh", "/add");
    const entry = { command: shell.command, args: shell.args, env: { API_KEY: "<YOUR_KEY>", REGION: "eu" }, autoApprove: [] };
    await paste(page, `\`\`\`json\n// for any client\n"mcpServers": {"Weather": ${JSON.stringify(entry)},}\n\`\`\``);
    await see(page, "Not used: autoApprove");
    await page.getByLabel("API_KEY", { exact: true }).fill("k-123456");
    await press(page, "Add and start");
    await page.getByRole("heading", { name: "Weather", level: 1 }).waitFor();

    const { instances: [made] } = await site.api("GET", "/instances?workspace_id=fresh");
    const { secrets } = await site.api("GET", "/secrets?workspace_id=fresh");
    assert.deepEqual(secrets.map((secret) => secret.used_by.length), [1]);
    const mcp = await site.connect(made.instance_id);
    assert.match((await sh(mcp, "echo $API_KEY $REGION")).result.content[0].text, /k-123456 eu/);
});

test("entries for an image, a hosted server and a personal key become specs that the daemon takes", async (page) => {
    await site.open(page, "/add");
    const url = "https://api.example/sse";
    const own = {
        environment: { KEY: "${user_secret:KEY}" },
        fields: { egress: ["api.example:443"], tools: { deny: ["drop_*"] }, user_secrets: { KEY: { hosts: ["api.example"] } } },
    };
    for (const [entry, spec] of [
        [{ type: "sse", url, headers: { "X-Team": "a" } }, { type: "remote", url, transport: "sse", headers: { "X-Team": "a" } }],
        [{ command: "docker", args: ["run", "-i", "-e", "A", "--env=B=x=y", "api.example/tool", "-v"], env: { A: "1" } },
            { type: "docker", image: "api.example/tool", cmd: ["-v"], environment: { A: "1", B: "x=y" } }],
        [{ command: "sh", env: own.environment, ...own.fields }, { type: "command", command: "sh", args: [], environment: own.environment, ...own.fields }],
    ]) {
        await page.route("**/instances", (route) => route.abort());
        await paste(page, JSON.stringify({ mcp: { servers: { tool: entry } } }));
        await page.getByLabel("Workspace").fill("unborn");
        await page.getByLabel("Pin its tools").uncheck();
        const [request] = await Promise.all([page.waitForRequest("**/instances"), press(page, "Add and start")]);
        assert.deepEqual(request.postDataJSON().json_spec, spec);
        const { errors } = await (await site.send("POST", "/instances/validate", request.postDataJSON())).json();
        assert.deepEqual(errors.filter((error) => !error.includes("cannot be pulled")), []);
    }
});

test("an entry that is faulty or fails says why, and leaves no secret", async (page) => {
    await site.manage(page, "faulty", "/add");
    for (const [text, message] of [
        ["npx some-server", "That is not JSON"],
        ['{"mcpServers": {}}', "No server is in it"],
        ['{"command": "docker", "args": ["run", "-v", "/:/host", "image"]}', "does not take Docker’s “-v”"],
    ]) {
        await paste(page, text);
        await see(page.getByRole("alert"), message);
    }

    const servers = {
        hosted: { url: "ftp://api.example/mcp", headers: { Authorization: "Bearer abc" } },
        github: { command: "docker", args: ["run", "-i", "--rm", "-e", "TOKEN", "example/github", "stdio"], env: { TOKEN: "${input:token}" } },
    };
    await paste(page, JSON.stringify({ servers }, null, 2));
    await page.getByText("example/github stdio", { exact: true }).waitFor();
    await page.getByRole("button", { name: "Add and start" }).first().click();
    await see(page.getByRole("alert"), "url");
    await look(page, "add");
    assert.equal((await site.api("GET", "/secrets?workspace_id=faulty")).total, 0);

    await paste(page, JSON.stringify({ broken: { command: "sh", args: ["-c", `echo '${MARKUP}' >&2; exit 3`] } }));
    await press(page, "Add and start");
    await see(page.getByRole("alert"), MARKUP);
    await look(page, "add-failed");
});
