// The daemon's API. The cookie signs each request in, and the page never sees it.

/**
 * The members that the console reads; /openapi.json has the rest.
 * @typedef {{public_url: string, provider: boolean, client: boolean}} Site
 * @typedef {{instance_id: string, name: string, workspace_id: string, state: string, error?: string}} Summary
 * @typedef {{name: string, description?: string, state: "missing" | "suspended" | "set", hosts: string[],
 *     oauth?: boolean, updated_at?: string}} UserSecret
 * @typedef {Summary & {secrets: UserSecret[], lacks: string[], runs?: string, egress?: string, revision?: number,
 *     own_state?: string, own_error?: string}} Server
 * @typedef {{id?: string, name: string, user?: string, admin: boolean, signed_in: boolean,
 *     workspaces: {id: string, role: string}[], servers: Server[]}} Me
 * @typedef {{command?: string | string[], args?: string[], url?: string, tools?: {pin?: boolean}}} Spec
 * @typedef {Summary & {image: string, package?: string, restarts: number, revision: number, json_spec: Spec,
 *     limits?: {memory_bytes: number}, usage?: {memory_bytes?: number},
 *     mcp?: {calls: number, sessions: number}}} Instance
 * @typedef {{time: string, type: string, outcome: string, token?: string, user?: string, method?: string,
 *     tool?: string, message?: string, duration_us?: number, host?: string, address?: string,
 *     port?: number, reason?: string}} AuditRecord
 */

const ROOT = new URL("..", import.meta.url);
const RETRY_MS = 2000;

export class ApiError extends Error {
    /** @param {string} message @param {number} status 0 if no answer came. */
    constructor(message, status) {
        super(message);
        this.status = status;
    }
}

/** A template tag that escapes each value. @param {TemplateStringsArray} parts @param {...string} values */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** @param {string} target @param {RequestInit} options */
export async function send(target, options) {
    try {
        return await fetch(new URL(target, ROOT), { cache: "no-store", ...options });
    } catch {
        throw new ApiError("Bulkhead does not answer. Check your connection, and that it is running.", 0);
    }
}

/** @param {Response} response */
export async function check(response) {
    if (response.ok) return response;
    const body = await response.json().catch(() => ({}));
    const message = body.errors?.join("\n") || body.message || body.error?.message;
    throw new ApiError(message ?? `The answer had the status ${response.status}.`, response.status);
}

/**
 * Fires "signed-out" when a sign-in is refused and cannot be renewed.
 * @param {string} method @param {string} target
 * @param {{body?: unknown, token?: string, signal?: AbortSignal}} options
 * @returns {Promise<Response>}
 */
export async function request(method, target, { body, token, signal } = {}) {
    const headers = new Headers({ "X-Bulkhead-Console": "1" });
    if (body) headers.set("Content-Type", "application/json");
    if (token) headers.set("Authorization", `Bearer ${token}`);
    const attempt = () => send(target, { method, headers, signal, body: JSON.stringify(body) });

    let response = await attempt();
    if (response.status !== 401 || token) return check(response);

    // A refresh token may be good only once, so all requests share one renewal.
    renewal ??= request("POST", "console/session/refresh").finally(() => (renewal = null));
    if (await renewal.catch((error) => (error.status === 403 ? null : Promise.reject(error)))) response = await attempt();
    if (response.status === 401) dispatchEvent(new Event("signed-out"));
    return check(response);
}

/** @type {Promise<Response> | null} */
let renewal = null;

/** @param {string} method @param {string} target @param {unknown} [body] */
export const call = async (method, target, body) => (await request(method, target, { body })).json();

/** @param {string} target @param {AbortSignal} [signal] */
export const get = async (target, signal) => (await request("GET", target, { signal })).json();

/** Yields the whole lines of each piece that arrives. @param {Response} response */
export async function* lines(response) {
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", piece; (piece = await reader?.read()) && !piece.done; ) {
        const whole = (rest + piece.value).split("\n");
        rest = whole.pop() ?? "";
        yield whole;
    }
}

/** The jobs of keep() whose last try failed. "trouble" is fired when they change. @type {Map<unknown, unknown>} */
export const troubles = new Map();

/** @param {unknown} job @param {unknown} [error] */
function setTrouble(job, error) {
    if (error) troubles.set(job, error);
    else if (!troubles.delete(job)) return;
    dispatchEvent(new Event("trouble"));
}

/**
 * Runs a job again and again until `signal` aborts. A browser has six connections for all its tabs,
 * so the job is stopped while this one is hidden. One that goes on calls `working` once it is.
 * @param {AbortSignal} signal @param {number} pauseMs
 * @param {(signal: AbortSignal, working: () => void) => Promise<void>} job
 */
export async function keep(signal, pauseMs, job) {
    while (!signal.aborted) {
        const turn = new AbortController();
        const either = AbortSignal.any([signal, turn.signal]);
        const ended = new Promise((resolve) => either.addEventListener("abort", resolve));
        document.addEventListener("visibilitychange", () => turn.abort(), { signal: either });
        if (!document.hidden) {
            await job(either, () => setTrouble(job)).then(
                () => setTrouble(job),
                (error) => setTrouble(job, !either.aborted && error));
            setTimeout(() => turn.abort(), pauseMs);
        }
        await ended;
    }
    setTrouble(job);
}

/**
 * Keeps a stream of lines open. Each connection starts afresh, and awaits `begin` first.
 * @param {string} target @param {AbortSignal} signal
 * @param {(signal: AbortSignal) => unknown} begin @param {(lines: string[]) => void} take
 */
export function follow(target, signal, begin, take) {
    keep(signal, RETRY_MS, async (turn, working) => {
        const response = await request("GET", target, { signal: turn });
        await begin(turn);
        working();
        // A reload or an expired token cuts a stream. The next try tells whether that is trouble.
        try {
            for await (const batch of lines(response)) take(batch);
        } catch (error) {
            if (!(error instanceof TypeError)) throw error;
        }
    });
}
