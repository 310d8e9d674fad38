#include "manager/image/user.h"

#include "base/str.h"

#define ID_MAX INT32_MAX /* Docker's limit: past it, some programs read an id as negative */

enum {
    FIELD_NAME = 0,
    FIELD_ID = 2,
    FIELD_GID = 3,
    FIELD_HOME = 5,
    FIELDS = 6,
};

struct entry {
    char *copy;
    const char *fields[FIELDS];
    uint32_t id;
};

static void entry_done(struct entry *entry)
{
    free(entry->copy);
}

static bool is_number(const char *text)
{
    return !str_empty(text) && text[strspn(text, "0123456789")] == '\0';
}

static bool parse_id(const char *text, uint32_t *ret)
{
    unsigned long long id = is_number(text) ? strtoull(text, NULL, 10) : UINT64_MAX;

    *ret = (uint32_t)id;
    return id <= ID_MAX;
}

/* Finds the first sound line with that name, or with that id if the key is a number. Returns 1 for
 * a line; 0 for none, with the id still set if the key is one; or a negative errno. */
static int look_up(const char *what, const char *key, const char *text, const char *fault,
                   struct entry *entry, struct error *err)
{
    bool numeric = is_number(key);
    uint32_t wanted = 0;

    if (numeric && !parse_id(key, &wanted))
        return error_say(err, EINVAL, "a %s id must be from 0 to %d", what, ID_MAX);
    char *rest = entry->copy = strdup(text ?: "");
    if (!rest)
        return error_oom(err);

    for (char *line; (line = strsep(&rest, "\n"));) {
        line = str_trim(line);
        for (size_t i = 0; i < FIELDS; i++)
            entry->fields[i] = strsep(&line, ":") ?: "";
        if (entry->fields[FIELD_NAME][0] != '#' && parse_id(entry->fields[FIELD_ID], &entry->id) &&
            (numeric ? entry->id == wanted : streq(entry->fields[FIELD_NAME], key)))
            return 1;
    }

    /* Docker knows root even in an image that has no such files. */
    entry->id = wanted;
    if (numeric || streq(key, "root"))
        return 0;
    return error_say(err, EINVAL, "the image has no such %s%s%s%s; give a name that it has, or a number",
                     what, text ? "" : " (", text ? "" : fault ?: "", text ? "" : ")");
}

static int resolve(const struct user_files *files, char *spec, struct image_user *ret,
                   struct error *err)
{
    CLEANUP(entry_done) struct entry user = { 0 };
    CLEANUP(entry_done) struct entry group = { 0 };
    const char *user_key = strsep(&spec, ":"), *group_key = spec;

    if (!*user_key || (group_key && (!*group_key || strchr(group_key, ':'))))
        return error_say(err, EINVAL, "expected USER or USER:GROUP, each a name or a number");

    int listed = look_up("user", user_key, files->passwd, files->passwd_fault, &user, err);
    if (listed < 0 || (group_key && look_up("group", group_key, files->group, files->group_fault,
                                            &group, err) < 0))
        return error_code(err);
    if (listed && !group_key && !parse_id(user.fields[FIELD_GID], &group.id))
        return error_say(err, EINVAL, "its line in the image's /etc/passwd has no valid group id");

    AUTO_FREE char *name = NULL;
    AUTO_FREE char *home = NULL;
    if (listed && (str_set(&name, user.fields[FIELD_NAME]) < 0 ||
                   str_set(&home, user.fields[FIELD_HOME]) < 0))
        return error_oom(err);
    *ret = (struct image_user){ user.id, group.id, take_ptr(name), take_ptr(home) };
    return 0;
}

int image_user_resolve(const struct user_files *files, const char *spec, struct image_user *ret,
                       struct error *err)
{
    AUTO_FREE char *copy = strdup(str_empty(spec) ? "0" : spec);

    if (!copy)
        return error_oom(err);
    return resolve(files, copy, ret, err) < 0 ? error_wrap(err, "user \"%.100s\"", spec ?: "") : 0;
}
