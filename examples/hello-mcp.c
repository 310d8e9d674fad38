/* A small MCP server on stdin and stdout, with no dependency but libc.
 *
 *     bulkhead run -- hello-mcp
 *
 * It never builds a tree. A value is a span of the input, and ids and strings are copied to the
 * reply as they were written, so nothing has to be decoded or escaped again. */

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define LINE_MAX_BYTES (64u << 20)
#define LATEST_VERSION "\"2025-11-25\""

enum {
    PARSE_ERROR = -32700,
    METHOD_NOT_FOUND = -32601,
    INVALID_PARAMS = -32602,
};

/* A JSON value's text, quotes included. Empty if the value is absent. */
struct span {
    const char *start;
    const char *end;
};

static const char tool_list[] =
    "{\"tools\":["
    "{\"name\":\"echo\",\"description\":\"Return the "
    "message\",\"inputSchema\":{\"type\":\"object\","
    "\"properties\":{\"message\":{\"type\":\"string\"}},\"required\":[\"message\"]}},"
    "{\"name\":\"add\",\"description\":\"Add two numbers\",\"inputSchema\":{\"type\":\"object\","
    "\"properties\":{\"a\":{\"type\":\"number\"},\"b\":{\"type\":\"number\"}},"
    "\"required\":[\"a\",\"b\"]}},"
    "{\"name\":\"whoami\",\"description\":\"Show this server's pid, user id and host name\","
    "\"inputSchema\":{\"type\":\"object\"}}]}";

static int span_length(struct span span)
{
    return (int)(span.end - span.start);
}

static bool span_is(struct span span, const char *text)
{
    size_t length = strlen(text);
    return (size_t)span_length(span) == length && memcmp(span.start, text, length) == 0;
}

static bool span_is_string(struct span span)
{
    return span_length(span) >= 2 && *span.start == '"';
}

static const char *skip_space(const char *at)
{
    while (*at == ' ' || *at == '\t' || *at == '\r')
        at++;
    return at;
}

/* The skip functions return NULL if the line ends before the value does. */
static const char *skip_string(const char *at)
{
    for (at++; *at != '"'; at++) {
        if (*at == '\\')
            at++;
        if (*at == '\0')
            return NULL;
    }
    return at + 1;
}

static const char *skip_value(const char *at)
{
    if (*at != '"' && *at != '{' && *at != '[')
        return at + strcspn(at, ",}] \t\r");

    size_t depth = 0;
    do {
        if (*at == '\0')
            return NULL;
        if (*at == '{' || *at == '[')
            depth++;
        else if (*at == '}' || *at == ']')
            depth--;
        at = *at == '"' ? skip_string(at) : at + 1;
    } while (at && depth > 0);
    return at;
}

/* Finds a member of an object. The key is given with its quotes. */
static struct span member(struct span object, const char *key)
{
    const struct span absent = { object.end, object.end };
    if (span_length(object) == 0 || *object.start != '{')
        return absent;

    const char *at = object.start;
    do {
        struct span name = { skip_space(at + 1), NULL };
        if (*name.start != '"' || !(name.end = skip_string(name.start)))
            return absent;
        at = skip_space(name.end);
        if (*at != ':')
            return absent;
        struct span value = { skip_space(at + 1), NULL };
        value.end = skip_value(value.start);
        if (!value.end)
            return absent;
        if (span_is(name, key))
            return value;
        at = skip_space(value.end);
    } while (*at == ',');
    return absent;
}

static bool span_to_number(struct span span, double *ret_number)
{
    char *end = NULL;
    if (span_length(span) == 0)
        return false;
    *ret_number = strtod(span.start, &end);
    return end == span.end;
}

static void put_span(struct span span)
{
    fwrite(span.start, 1, (size_t)span_length(span), stdout);
}

static void begin_reply(struct span id)
{
    fputs("{\"jsonrpc\":\"2.0\",\"id\":", stdout);
    put_span(id);
}

static void reply_result(struct span id, const char *json)
{
    begin_reply(id);
    printf(",\"result\":%s}\n", json);
}

static void reply_error(struct span id, int code, const char *message)
{
    begin_reply(id);
    printf(",\"error\":{\"code\":%d,\"message\":\"%s\"}}\n", code, message);
}

/* The text is the inside of a JSON string. */
static void reply_text(struct span id, const char *text, size_t length, bool is_error)
{
    begin_reply(id);
    fputs(",\"result\":{\"content\":[{\"type\":\"text\",\"text\":\"", stdout);
    fwrite(text, 1, length, stdout);
    fputs(is_error ? "\"}],\"isError\":true}}\n" : "\"}]}}\n", stdout);
}

static void reply_refusal(struct span id, const char *reason)
{
    reply_text(id, reason, strlen(reason), true);
}

static void tool_echo(struct span id, struct span arguments)
{
    struct span message = member(arguments, "\"message\"");
    if (span_is_string(message))
        reply_text(id, message.start + 1, (size_t)span_length(message) - 2, false);
    else
        reply_refusal(id, "echo needs a string named message");
}

static void tool_add(struct span id, struct span arguments)
{
    double a = 0;
    double b = 0;
    if (!span_to_number(member(arguments, "\"a\""), &a) ||
        !span_to_number(member(arguments, "\"b\""), &b) || !isfinite(a + b)) {
        reply_refusal(id, "add needs two numbers named a and b");
        return;
    }
    char sum[32];
    snprintf(sum, sizeof(sum), "%.15g", a + b);
    reply_text(id, sum, strlen(sum), false);
}

static void tool_whoami(struct span id)
{
    struct utsname system = { 0 };
    uname(&system);
    system.nodename[strcspn(system.nodename, "\"\\")] = '\0';

    char text[128];
    snprintf(text, sizeof(text), "pid %d, uid %u, host %s", getpid(), getuid(), system.nodename);
    reply_text(id, text, strlen(text), false);
}

static void call_tool(struct span id, struct span params)
{
    struct span name = member(params, "\"name\"");
    struct span arguments = member(params, "\"arguments\"");
    if (span_is(name, "\"echo\""))
        tool_echo(id, arguments);
    else if (span_is(name, "\"add\""))
        tool_add(id, arguments);
    else if (span_is(name, "\"whoami\""))
        tool_whoami(id);
    else
        reply_error(id, INVALID_PARAMS, "Unknown tool");
}

static void initialize(struct span id, struct span params)
{
    static const char *const older[] = { "\"2024-11-05\"", "\"2025-03-26\"", "\"2025-06-18\"" };
    const char *version = LATEST_VERSION;
    for (size_t i = 0; i < sizeof(older) / sizeof(older[0]); i++)
        if (span_is(member(params, "\"protocolVersion\""), older[i]))
            version = older[i];

    begin_reply(id);
    printf(",\"result\":{\"protocolVersion\":%s,\"capabilities\":{\"tools\":{}},"
           "\"serverInfo\":{\"name\":\"hello-mcp\",\"version\":\"1.0.0\"}}}\n",
           version);
}

static void handle_line(const char *line)
{
    static const char null[] = "null";
    struct span message = { skip_space(line), NULL };
    if (*message.start == '\0')
        return;
    if (*message.start != '{' || !(message.end = skip_value(message.start))) {
        reply_error((struct span){ null, null + strlen(null) }, PARSE_ERROR, "Parse error");
        return;
    }

    struct span id = member(message, "\"id\"");
    struct span method = member(message, "\"method\"");
    if (span_length(id) == 0 || span_length(method) == 0)
        return; /* a notification or a response */

    if (span_is(method, "\"tools/call\""))
        call_tool(id, member(message, "\"params\""));
    else if (span_is(method, "\"tools/list\""))
        reply_result(id, tool_list);
    else if (span_is(method, "\"initialize\""))
        initialize(id, member(message, "\"params\""));
    else if (span_is(method, "\"ping\""))
        reply_result(id, "{}");
    else
        reply_error(id, METHOD_NOT_FOUND, "Method not found");
}

int main(void)
{
    /* Pages that no line reaches are never touched, so the size costs nothing. */
    static char input[LINE_MAX_BYTES];
    size_t used = 0;

    for (;;) {
        ssize_t count = read(STDIN_FILENO, input + used, sizeof(input) - used);
        if (count <= 0)
            return count == 0 ? EXIT_SUCCESS : EXIT_FAILURE;

        char *line = input;
        char *unseen = input + used;
        char *end = unseen + count;
        for (char *newline; (newline = memchr(unseen, '\n', (size_t)(end - unseen)));) {
            *newline = '\0';
            handle_line(line);
            line = unseen = newline + 1;
        }
        /* One write answers everything that one read brought. */
        if (fflush(stdout) != 0)
            return EXIT_FAILURE;

        used = (size_t)(end - line);
        if (used == sizeof(input)) {
            fputs("hello-mcp: a message is longer than 64 MiB\n", stderr);
            return EXIT_FAILURE;
        }
        if (line != input)
            memmove(input, line, used);
    }
}
