// Reads the entry that a server's README gives for a client. What it cannot honour, it refuses.

/**
 * `values` are the variables of a program, or the headers of a remote server.
 * @typedef {{name: string, spec: Record<string, unknown>, runs: string, values: Record<string, string>,
 *     unused: string[]}} Entry
 */

const STRING = /"(?:\\.|[^"\\])*"/.source;
const COMMENT = new RegExp(`(${STRING})|//.*|/\\*[^]*?\\*/`, "g");
const LAST_COMMA = new RegExp(`(${STRING})|,(?=\\s*(?:[}\\]]|$))`, "g");
const URL_KEYS = ["url", "serverUrl", "httpUrl"];
/** Fields of a spec that restrain a server or ask for a person's own key. To drop one would open it wider. */
const SPEC_FIELDS = ["egress", "access", "resources", "read_only", "per_user", "user_secrets"];
const NEEDLESS_FLAGS = ["-i", "--interactive", "--rm", "--init", "--pull=always"];

/** @param {unknown} value @returns {value is Record<string, unknown>} */
const isObject = (value) => Boolean(value) && typeof value === "object" && !Array.isArray(value);

/** Allows a code fence, comments, last commas, and members without their braces. @param {string} text */
function parse(text) {
    const json = text.trim().replace(/^```.*\n|\n```$/g, "").replace(COMMENT, "$1").replace(LAST_COMMA, "$1").trim();
    try {
        return JSON.parse(json.startsWith('"') ? `{${json}}` : json);
    } catch (error) {
        throw new Error(`That is not JSON: ${error instanceof Error && error.message}`, { cause: error });
    }
}

/** @param {unknown} object @param {string} key */
function readValues(object = {}, key) {
    if (!isObject(object) || Object.values(object).some((value) => typeof value === "object"))
        throw new Error(`“${key}” must map each name to a text.`);
    return Object.fromEntries(Object.entries(object).map(([name, value]) => [name, String(value)]));
}

/** @param {string[]} words What follows "docker run". @param {Record<string, string>} outer */
function readDockerRun([...words], outer) {
    /** @type {Record<string, string>} */
    const values = {};
    while (words[0]?.startsWith("-")) {
        const flag = words.shift() ?? "";
        const variable = flag === "-e" || flag === "--env" ? words.shift() : flag.match(/^--env=(.*)/s)?.[1];
        const [name, ...value] = variable?.split("=") ?? [];
        if (name) values[name] = value.length > 0 ? value.join("=") : (outer[name] ?? "");
        else if (!NEEDLESS_FLAGS.includes(flag))
            throw new Error(`The console does not take Docker’s “${flag}”. Save the entry in a file, and run “bulkhead up” on it.`);
    }
    const [image, ...cmd] = words;
    if (!image) throw new Error("The “docker run” command names no image.");
    return { spec: { type: "docker", image, ...(cmd.length > 0 && { cmd }) }, runs: words.join(" "), values };
}

/** @param {string} name @param {Record<string, unknown>} entry @returns {Entry} */
function readEntry(name, entry) {
    const besides = (/** @type {string[]} */ ...used) => Object.keys(entry).filter((key) => key !== "type" && !used.includes(key));
    if (!entry.command) {
        const key = URL_KEYS.find((candidate) => entry[candidate]) ?? "url";
        const spec = { type: "remote", url: entry[key], ...(entry.type === "sse" && { transport: "sse" }) };
        return { name, spec, runs: String(spec.url), values: readValues(entry.headers, "headers"), unused: besides(key, "headers") };
    }

    const { command, args = [] } = entry;
    if (typeof command !== "string" || !Array.isArray(args) || args.some((arg) => typeof arg !== "string"))
        throw new Error("“command” must be a text, and “args” a list of texts.");
    const values = readValues(entry.env, "env"), unused = besides("command", "args", "env");
    if (!/(^|\/)(docker|podman)$/.test(command))
        return { name, spec: { type: "command", command, args }, runs: [command, ...args].join(" "), values, unused };
    if (args[0] !== "run") throw new Error("Of Docker’s commands, only “docker run” can be an instance.");
    const run = readDockerRun(args.slice(1), values);
    return { name, ...run, unused: [...unused, ...Object.keys(values).filter((key) => !(key in run.values)).map((key) => `env.${key}`)] };
}

/** @param {Entry} read @param {Record<string, unknown>} entry @returns {Entry} */
function withOwnFields(read, entry) {
    const own = read.unused.filter((key) => SPEC_FIELDS.includes(key) || (key === "tools" && isObject(entry.tools)) ||
        (key === "oauth" && entry.oauth === true));
    const spec = { ...read.spec, ...Object.fromEntries(own.map((key) => [key, entry[key]])) };
    return { ...read, spec, unused: read.unused.filter((key) => !own.includes(key)) };
}

/** Finds the entries, under whichever keys a client keeps them. @param {unknown} value @returns {Entry[]} */
function find(value, name = "") {
    if (!isObject(value)) return [];
    if (["command", ...URL_KEYS].some((key) => value[key])) return [withOwnFields(readEntry(name, value), value)];
    return Object.entries(value).flatMap(([key, member]) => find(member, key));
}

/** @param {string} text */
export function readEntries(text) {
    const entries = find(parse(text));
    if (entries.length === 0) throw new Error("No server is in it. An entry has a “command” or a “url”.");
    return entries;
}
