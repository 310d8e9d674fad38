import assert from "node:assert/strict";
import { look, press, providerSite, see, site, test } from "./support.mjs";

async function goToProvider(page) {
    await page.goto(`${providerSite.url}/console/#/me`);
    await press(page, "Sign in with your organisation");
}

test("a token signs in by keyboard, and out", async (page) => {
    await page.goto(`${site.url}/console`);
    await page.getByLabel("Token").waitFor();
    await page.keyboard.type("bh_wrong\n");
    await see(page, "unknown or revoked");
    await look(page, "sign-in-refused");

    await page.keyboard.press("Control+A");
    await page.keyboard.type(` ${site.admin} \n`);
    await page.getByRole("heading", { name: "Instances" }).waitFor();
    await page.keyboard.press("Tab");
    await page.keyboard.press("Enter");
    await page.getByRole("heading", { name: "Add a server" }).waitFor();
    assert.equal(await page.evaluate(() => document.cookie + localStorage.length + sessionStorage.length), "00");

    await page.reload();
    await press(page, "Sign out");
    await see(page, "Sign in to Bulkhead");
    assert.deepEqual(await page.context().cookies(), []);
});

test("a revoked token ends the page that it has open", async (page) => {
    const { id, token } = await site.api("POST", "/tokens", { workspace_id: "brief", role: "manage" });
    await site.open(page, "/instances", token);
    await see(page, "No instances yet");
    await look(page, "instances-empty");
    await site.api("DELETE", `/tokens/${id}`);
    await see(page, "Your sign-in has ended");
});

test("a person signs in at the provider, and the sign-in is renewed", async (page) => {
    await providerSite.api("PUT", "/workspaces/office", { members: ["group:staff"] });
    await providerSite.create("office", "notes");
    await page.goto(`${providerSite.url}/console/`);
    await see(page, "Use a token instead");
    await look(page, "sign-in");
    await goToProvider(page);
    await page.locator("[name=login]").fill("dev@example.com");
    await page.locator("[name=password]").fill("-");
    await press(page, "Sign-in");
    await press(page, "Continue");

    await see(page.getByRole("banner"), "dev@example.com");
    assert.equal(page.url(), `${providerSite.url}/console/#/me`);
    await see(page, "Your client will ask you to sign in");
    const secret = async () => (await page.context().cookies()).find(({ name }) => name === "bulkhead").value;
    const first = await secret();

    // Twice, since the first renewal must leave what the second needs.
    for (let i = 0; i < 2; i++) {
        await page.context().clearCookies({ name: "bulkhead" });
        await page.reload();
        await page.getByRole("region", { name: "notes" }).waitFor();
    }
    assert.notEqual(await secret(), first);
    await page.getByText("Tools", { exact: true }).click();
    await see(page, "whoami");

    await providerSite.api("DELETE", "/users/dev@example.com");
    await page.reload();
    await see(page, "Sign in to Bulkhead");
});

test("a sign-in that is cancelled, or was begun elsewhere, fails", async (page) => {
    await goToProvider(page);
    await page.getByRole("link", { name: "Cancel" }).click();
    await see(page, "The provider did not sign you in");

    await page.goto(`${providerSite.url}/console/?code=any&state=another`);
    await see(page, "was not begun in this browser");
});

test("a daemon that does not answer is said so, until it does", async (page) => {
    await site.manage(page, "calm", "/instances");
    await see(page, "No instances yet");
    await page.route("**/metrics", (route) => route.abort());
    await see(page, "Not live, and trying again");
    await look(page, "unreachable");
    await page.unroute("**/metrics");
    await page.getByText("Not live").waitFor({ state: "detached" });
});

test("a fleet's host that does not answer is named, until it does", async (page) => {
    await page.route("**/instances", (route) => route.fulfill({ json: { instances: [], unreachable_hosts: ["b"] } }));
    await site.manage(page, "partial", "/instances");
    await see(page, "Host b does not answer");
    await page.unroute("**/instances");
    await page.getByText("Not live").waitFor({ state: "detached" });
});
