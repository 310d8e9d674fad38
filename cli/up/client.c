/* An entry of a client's configuration: {"command", "args", "env"}, and what clients add. */
#include "cli/up/reader.h"

#include "base/str.h"
#include "cli/draft.h"
#include "cli/suggest.h"

#include <stdio.h>
#include <unistd.h>

/* Fields of our own spec that an entry may carry. Clients pass over them. */
static const char *const spec_fields[] = {
    "egress",     "env_vars",  "health_check", "idle_timeout", "image",     "labels",
    "mounts",     "own_files", "port",         "read_only",    "resources", "sessions",
    "tools",      "user",      "working_dir",  "volumes",      "mcp_path",  "sse_path",
    "doze_after", "access",    "per_user",     "user_secrets", NULL,
};

/* Fields that are read here, or that only describe the server. */
static const char *const client_fields[] = {
    "args",    "command", "cwd",     "env",     "envFile",  "name",     "description",
    "gallery", "source",  "version", "comment", "_comment", "$comment", NULL,
};

/* When a client asks, how long it waits and how it debugs are not ours to act on. */
static const char *const steering_fields[] = {
    "alwaysAllow",         "autoApprove",      "dev",   "remote", "settings", "timeout",
    "startup_timeout_sec", "tool_timeout_sec", "trust", NULL,
};

static const char *const tool_lists[][2] = {
    { "tools", "allow" },        { "includeTools", "allow" }, { "enabled_tools", "allow" },
    { "disabledTools", "deny" }, { "excludeTools", "deny" },  { "disabled_tools", "deny" },
};

static const char *const known_programs[] = {
    "npx", "uvx", "uv", "node", "python3", "docker", "podman", NULL,
};

static const char *base_name(const char *path)
{
    const char *slash = strrchr(path, '/') ?: strrchr(path, '\\');

    return slash ? slash + 1 : path;
}

static int read_env(struct reader *r, const cJSON *entry, struct strv *env)
{
    const cJSON *variables = json_get(entry, "env");
    const char *file = json_get_str(entry, "envFile");
    const cJSON *variable;

    if (file) {
        AUTO_FREE char *path = NULL;
        if (values_expand(r, "envFile", file, NULL, false, &path) < 0 ||
            values_read_file(r, path, true, env) < 0)
            return error_wrap(r->err, "envFile");
    }
    if (variables && !cJSON_IsObject(variables))
        return reader_refuse(r, "\"env\" must be an object, such as {\"NAME\": \"value\"}");

    cJSON_ArrayForEach(variable, variables) {
        const char *name = variable->string;
        AUTO_WIPE char *value = NULL;

        if (cJSON_IsNull(variable))
            continue;
        if (!*name || strchr(name, '='))
            return reader_refuse(r, "a name in \"env\" is empty or holds a \"=\"");
        if (!reader_scalar(variable))
            return reader_refuse(r, "env.%.64s must be text; put it in quotes", name);
        if (values_expand(r, name, reader_scalar(variable), NULL, false, &value) < 0)
            return error_wrap(r->err, "env.%.64s", name);
        if (strv_env_set(env, name, value) < 0)
            return error_oom(r->err);
    }
    return 0;
}

/* Whether a command is a whole line or its start, and not a path with a space in it. */
static bool is_line(const char *command, bool has_arguments)
{
    char first[PATH_MAX];

    if (!strpbrk(command, " \t") || access(command, F_OK) == 0)
        return false;
    str_copy(first, sizeof(first), command);
    first[strcspn(first, " \t")] = '\0';
    if (reader_is_among(base_name(first), known_programs))
        return true;
    return !strchr(command, '\\') &&
           (!has_arguments || !strchr(first, '/') || access(first, X_OK) == 0);
}

/* Drops the words before `from`, and splits the next if it is a line, as some clients do. */
static int take_command(struct reader *r, struct strv *words, size_t from)
{
    if (from >= words->len || !words->items)
        return reader_refuse(r, "\"command\" is blank");

    const char *command = words->items[from];
    const struct strv rest = { words->items + from + 1, words->len - from - 1 };
    const bool split = is_line(command, rest.len > 0);
    AUTO_STRV struct strv result = { 0 };

    if (split && strpbrk(command, "\"'|&;<>"))
        return reader_refuse(r, "\"command\" is not run by a shell; put its arguments in \"args\"");
    if ((split ? strv_split(&result, command, " \t") : strv_add(&result, command)) < 0)
        return error_oom(r->err);
    if (result.len == 0)
        return reader_refuse(r, "\"command\" is blank");
    if (strv_extend(&result, &rest) < 0)
        return error_oom(r->err);

    strv_done(words);
    *words = result;
    result = (struct strv){ 0 };
    return 0;
}

static int add_words(struct reader *r, const cJSON *list, struct strv *words)
{
    const cJSON *word;

    cJSON_ArrayForEach(word, list) {
        if (!reader_scalar(word))
            return reader_refuse(r, "\"%s\" may hold only text; put each argument in quotes",
                                 list->string);
        if (strv_add(words, reader_scalar(word)) < 0)
            return error_oom(r->err);
    }
    return 0;
}

/* The command and its arguments, without the "cmd /c" that Windows needs. */
static int read_words(struct reader *r, const cJSON *entry, struct strv *words)
{
    const cJSON *command = json_get(entry, "command");
    const cJSON *arguments = json_get(entry, "args");

    if (cJSON_IsArray(command) ? !command->child : str_empty(cJSON_GetStringValue(command)))
        return reader_refuse(r, "\"command\" is missing: the program to run, such as \"npx\"");
    if (arguments && !cJSON_IsArray(arguments))
        return reader_refuse(r, "\"args\" must be an array with one string for each argument");

    if (cJSON_IsString(command) && strv_add(words, command->valuestring) < 0)
        return error_oom(r->err);
    if (add_words(r, command, words) < 0 || add_words(r, arguments, words) < 0 ||
        take_command(r, words, 0) < 0)
        return error_code(r->err);
    if (words->len > 2 && reader_is_among(base_name(words->items[0]), WORDS("cmd", "cmd.exe")) &&
        strcasecmp(words->items[1], "/c") == 0)
        return take_command(r, words, 2);
    return 0;
}

/* Undoes what another computer needed: Windows's suffixes, and the path at which a well-known
 * program was installed there. */
static void make_portable(char *program)
{
    char name[16];

    if (access(program, F_OK) == 0)
        return;
    str_copy(name, sizeof(name), base_name(program));
    if (str_ends_with(name, ".cmd") || str_ends_with(name, ".exe"))
        *strrchr(name, '.') = '\0';
    if (reader_is_among(name, known_programs))
        memcpy(program, name, strlen(name) + 1);
}

static int set_command(struct reader *r, const cJSON *entry, const struct strv *words,
                       const struct strv *env)
{
    const char *program = words->items[0];
    const char *cwd = json_get_str(entry, "cwd");
    AUTO_FREE char *expanded = NULL;

    if (!str_empty(cwd) && values_expand(r, "cwd", cwd, NULL, false, &expanded) < 0)
        return error_wrap(r->err, "cwd");
    AUTO_FREE char *directory = draft_absolute(expanded ?: ".", r->folder);
    AUTO_FREE char *command =
        strchr(program, '/') && directory ? draft_absolute(program, directory) : strdup(program);
    const struct strv arguments = { words->items + 1, words->len - 1 };
    if (!directory || !command || !json_add_str(r->spec, "type", "command") ||
        !json_add_str(r->spec, "command", command) || !json_add_strv(r->spec, "args", &arguments))
        return error_oom(r->err);

    if (expanded && draft_set_str(r->spec, "working_dir", directory, r->err) < 0)
        return error_code(r->err);
    if (json_get(r->spec, "port") && draft_set_str(r->spec, "transport", "http", r->err) < 0)
        return error_code(r->err);
    return values_set_env(r, env) < 0 ? error_code(r->err) : paths_check(r);
}

static int set_container(struct reader *r, const cJSON *entry, const struct strv *words,
                         const struct strv *env)
{
    const char *transport = json_get_str(entry, "transport");

    if (docker_read(r, words->items + 1, env) < 0)
        return error_code(r->err);
    if (json_get(r->spec, "port") && reader_is_among(transport, WORDS("stdio", "http")) &&
        draft_set_str(r->spec, "transport", transport, r->err) < 0)
        return error_code(r->err);
    if (!str_empty(json_get_str(entry, "cwd")))
        return reader_warn(r, "\"cwd\" is ignored: docker's relative paths start at %s", r->folder);
    return 0;
}

static int read_program(struct reader *r, const cJSON *entry)
{
    AUTO_STRV struct strv env = { 0 };
    AUTO_STRV struct strv written = { 0 };
    AUTO_STRV struct strv words = { 0 };

    if (read_env(r, entry, &env) < 0 || read_words(r, entry, &written) < 0)
        return error_code(r->err);
    if (written.len == 0)
        return reader_refuse(r, "\"command\" is blank");
    make_portable(written.items[0]);

    const bool docker =
        reader_is_among(base_name(written.items[0]), WORDS("docker", "podman", "nerdctl"));
    STRV_FOREACH(word, &written) {
        char place[32] = "command", *expanded = NULL;

        if (words.len > 0)
            snprintf(place, sizeof(place), "argument %zu", words.len);
        if (values_expand(r, place, word, &env, !docker, &expanded) < 0)
            return error_code(r->err);
        if (strv_push(&words, expanded) < 0)
            return error_oom(r->err);
    }
    if (words.len == 0 || !*words.items[0])
        return reader_refuse(r, "\"command\" is blank");
    return (docker ? set_container : set_command)(r, entry, &words, &env);
}

/* A client's own tool filters become the policy, so that no tool is opened by the move. */
static int read_tool_list(struct reader *r, const cJSON *list, const char *key)
{
    const cJSON *tool;

    if (!cJSON_IsArray(list))
        return reader_refuse(r, "\"%s\" must be an array of tools' names", list->string);
    cJSON *names = draft_array(draft_object(r->spec, "tools"), key);
    cJSON_ArrayForEach(tool, list) {
        if (!cJSON_IsString(tool))
            return reader_refuse(r, "\"%s\" may hold only tools' names", list->string);

        /* With a stray space, an entry would deny nothing. */
        AUTO_FREE char *name = strdup(tool->valuestring);
        if (!name || !json_add_str(names, NULL, str_trim(name)))
            return error_oom(r->err);
    }
    return 0;
}

static int read_tool_lists(struct reader *r, const cJSON *entry)
{
    for (size_t i = 0; i < ARRAY_LEN(tool_lists); i++) {
        const cJSON *list = json_get(entry, tool_lists[i][0]);
        bool everything =
            list && *tool_lists[i][1] == 'a' && streq(cJSON_GetStringValue(list->child), "*");

        if (list && !(i == 0 && cJSON_IsObject(list)) && !everything &&
            read_tool_list(r, list, tool_lists[i][1]) < 0)
            return error_code(r->err);
    }
    return 0;
}

static bool is_tool_list(const cJSON *field)
{
    for (size_t i = 0; i < ARRAY_LEN(tool_lists); i++)
        if (streq(field->string, tool_lists[i][0]))
            return i > 0 || cJSON_IsArray(field);
    return false;
}

static int check_transport(struct reader *r, const cJSON *entry)
{
    for (const char *const *key = WORDS("type", "transport", "transportType"); *key; key++) {
        const char *name = json_get_str(entry, *key) ?: "";

        if ((strcasestr(name, "http") || streq(name, "sse")) && !json_get(r->spec, "port"))
            return reader_warn(r, "\"%s\" is ignored: without a \"port\" it is spoken to on stdio",
                               *key);
    }
    return 0;
}

/* Several clients have an "oauth" of their own, with other members. */
static bool is_our_oauth(const cJSON *field)
{
    const cJSON *member;

    if (!streq(field->string, "oauth"))
        return false;
    if (!cJSON_IsObject(field))
        return cJSON_IsTrue(field);
    cJSON_ArrayForEach(member, field)
        if (!reader_is_among(member->string,
                             WORDS("client_id", "client_secret", "issuer", "scope")))
            return false;
    return field->child;
}

static int read_other_field(struct reader *r, const cJSON *field)
{
    const char *key = field->string;
    struct suggestion nearest = { .typed = key };

    if (reader_is_among(key, WORDS("cwd", "envFile")) && !cJSON_IsString(field))
        return reader_refuse(r, "\"%s\" must be one path, in quotes", key);
    if (reader_is_among(key, client_fields) || reader_is_switch(key) || is_tool_list(field) ||
        reader_is_among(key, WORDS("type", "transport", "transportType")))
        return 0;
    if (reader_is_among(key, steering_fields))
        return field->child || cJSON_IsTrue(field) || cJSON_IsString(field)
                   ? reader_warn(r, "\"%s\" is ignored: it is for the client to act on", key)
                   : 0;
    if (reader_is_among(key, spec_fields) || is_our_oauth(field))
        return json_add(r->spec, key, cJSON_Duplicate(field, true)) ? 0 : error_oom(r->err);

    /* Ignoring a misspelt "egress" or "env" would run something other than what was meant. */
    for (const char *const *known = spec_fields; *known; known++)
        suggest_consider(&nearest, *known);
    for (const char *const *known = WORDS("args", "command", "env", "disabled"); *known; known++)
        suggest_consider(&nearest, *known);
    if (streq(key, "environment"))
        nearest.best = "env";
    if (nearest.best)
        return reader_refuse(r, "unknown field \"%.64s\"; did you mean \"%s\"?", key, nearest.best);
    return reader_warn(r, "unknown field \"%.64s\" is ignored", key);
}

/* Zed once nested the program under "command", and Continue does under "transport". */
static int add_flattened(struct reader *r, const cJSON *object, cJSON *flat)
{
    const cJSON *field;

    cJSON_ArrayForEach(field, object) {
        const char *key = field->string;

        if (cJSON_IsNull(field))
            continue;
        if (cJSON_IsObject(field) && reader_is_among(key, WORDS("command", "transport"))) {
            if (add_flattened(r, field, flat) < 0)
                return error_code(r->err);
            continue;
        }
        if (streq(key, "path") && streq(object->string, "command"))
            key = "command";
        if (streq(key, "environment") && r->opencode)
            key = "env";
        if (json_get(flat, key))
            return reader_refuse(r, "it gives \"%.64s\" twice; remove one", key);
        if (!json_add(flat, key, cJSON_Duplicate(field, true)))
            return error_oom(r->err);
    }
    return 0;
}

static const char *why_nothing_to_run(const struct reader *r, const cJSON *entry)
{
    if (json_get(entry, "command"))
        return NULL;
    if (remote_entry_matches(entry))
        return r->options->remote ? NULL
                                  : "it is a remote server; --remote serves it too, and lets the "
                                    "whole workspace use its headers";
    if (json_get(entry, "settings") || streq(json_get_str(entry, "source"), "extension"))
        return "an extension of Zed provides it; give it a \"command\" to run it here";
    return NULL;
}

int client_entry_read(struct reader *r, const cJSON *written)
{
    AUTO_JSON cJSON *entry = cJSON_CreateObject();
    const cJSON *field;

    if (!cJSON_IsObject(written))
        return reader_refuse(r, "a server must be an object, with a \"command\"");
    r->opencode = cJSON_IsArray(json_get(written, "command"));
    if (add_flattened(r, written, entry) < 0 || reader_read_switches(r, entry) < 0)
        return error_code(r->err);
    if (!r->entry->skipped) {
        r->entry->skipped = why_nothing_to_run(r, entry);
        r->entry->awaits_remote = r->entry->skipped && remote_entry_matches(entry);
    }
    if (r->entry->skipped)
        return 0;

    const bool remote = remote_entry_matches(entry);
    cJSON_ArrayForEach(field, entry)
        if (!(remote && remote_entry_reads(field->string)) && read_other_field(r, field) < 0)
            return error_code(r->err);
    if (read_tool_lists(r, entry) < 0 || (remote ? remote_entry_read : read_program)(r, entry) < 0)
        return error_code(r->err);
    return remote ? 0 : check_transport(r, entry);
}
