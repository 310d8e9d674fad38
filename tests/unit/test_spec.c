#include "tests/unit/support.h"

#include "base/str.h"
#include "manager/instance/masks.h"
#include "manager/instance/spec.h"

struct parsed {
    struct spec spec;
    struct faults faults;
    char *errors, *warnings;
};

static void parsed_done(struct parsed *p)
{
    spec_done(&p->spec);
    faults_done(&p->faults);
    free(p->errors);
    free(p->warnings);
}
#define AUTO_PARSED CLEANUP(parsed_done)

/* The text has ' for ". */
static struct parsed parse(const char *text)
{
    AUTO_FREE char *quoted = strdup(text);
    AUTO_JSON cJSON *json = NULL;
    struct parsed p = { 0 };
    struct error err;

    for (char *c = quoted; (c = strchr(c, '\''));)
        *c = '"';
    assert_ok(json_parse(quoted, strlen(quoted), JSON_DEFAULT_DEPTH, &json, &err), err);
    spec_parse(json, &p.spec, &p.faults);
    p.errors = strv_join(&p.faults.errors, "\n");
    p.warnings = strv_join(&p.faults.warnings, "\n");
    return p;
}

static void test_every_field(UNUSED void **state)
{
    AUTO_PARSED struct parsed p = parse(
        "{'image': 'mcp/filesystem:latest', 'port': 8001, 'cmd': ['--port', 8001], 'user': 'node',"
        " 'entrypoint': [], 'environment': {'A': '1', 'B': true, 'C': null}, 'env_vars': ['TOKEN'],"
        " 'resources': {'memory_limit': '256Mi', 'cpu_limit': '500m', 'pids_limit': 64},"
        " 'mounts': [{'source': '/srv//a/./b/'}], 'volumes': [{'name': 'v', 'target': '/data'}],"
        " 'read_only': true, 'egress': [], 'sessions': 'shared', 'idle_timeout': '5m',"
        " 'tools': {'allow': [], 'pin': true}, 'available_tools': []}");
    const struct spec *s = &p.spec;

    assert_string_equal(p.errors, "");
    assert_string_equal(p.warnings, "");
    assert_int_equal(s->type, SPEC_DOCKER);
    assert_int_equal(s->port, 8001);
    assert_true(s->has_entrypoint && s->entrypoint.len == 0);
    assert_string_equal(s->args.items[1], "8001");
    assert_string_equal(strv_env_get(&s->environment, "B"), "true");
    assert_null(strv_env_get(&s->environment, "C"));
    assert_int_equal(s->memory_bytes, 256 * MIB);
    assert_int_equal(s->cpu_millis, 500);
    assert_int_equal(s->pids, 64);
    assert_int_equal(s->disk_bytes, 2 * GIB);
    assert_string_equal(s->mounts.items[0].target, "/srv/a/b");
    assert_false(s->mounts.items[0].writable);
    assert_string_equal(s->egress, "none");
    assert_int_equal(s->sessions, SPEC_SESSIONS_SHARED);
    assert_int_equal(s->idle_timeout_ms, 300000);
    assert_true(s->read_only && s->tools.has_allow && s->tools.pin);
}

static void test_transport(UNUSED void **state)
{
    static const struct {
        const char *text;
        enum spec_transport want;
    } cases[] = {
        { "{'image': 'a', 'port': 80}", SPEC_TRANSPORT_DETECT },
        { "{'image': 'a'}", SPEC_TRANSPORT_STDIO },
        { "{'image': 'a', 'port': 80, 'transport': 'stdio'}", SPEC_TRANSPORT_STDIO },
        { "{'image': 'a', 'port': 80, 'transport': 'sse'}", SPEC_TRANSPORT_HTTP },
        { "{'type': 'command', 'command': 'a', 'port': 'ignored'}", SPEC_TRANSPORT_STDIO },
        { "{'command': 'a', 'port': 80, 'transport': 'streamable-http'}", SPEC_TRANSPORT_STDIO },
        { "{'command': 'a', 'port': 80, 'transport': 'http'}", SPEC_TRANSPORT_HTTP },
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        AUTO_PARSED struct parsed p = parse(cases[i].text);

        if (p.faults.invalid || p.spec.transport != cases[i].want)
            fail_msg("%s: got %d (%s)", cases[i].text, p.spec.transport, p.errors);
    }
}

static void test_each_fault_names_its_field(UNUSED void **state)
{
    static const struct {
        const char *members, *error, *warning;
    } cases[] = {
        { "'port': 65535", NULL, NULL },
        { "'port': 65536", "port", NULL },
        { "'port': 0", "port", NULL },
        { "'port': 1.5", "port", NULL },
        { "'transport': 'http'", "needs the port", NULL },
        { "'cmd': 'a b'", "cmd must be an array", NULL },
        { "'cmd': null", NULL, NULL },
        { "'environment': []", "environment must be an object", NULL },
        { "'environment': {'A': {}}", "environment.A", NULL },
        { "'environment': {'A': 12345678901234567890}", "environment.A", NULL },
        { "'env_vars': ['A=b']", "env_vars", NULL },
        { "'resources': {'memory_limit': 'lots'}", "resources.memory_limit", NULL },
        { "'resources': {'memory_limit': '1k'}", "from 4m", NULL },
        { "'resources': {'cpu_limit': '0'}", "resources.cpu_limit", NULL },
        { "'resources': {'memory_limit': 512}", NULL, "should be a string" },
        { "'resources': 'small'", NULL, "resources" },
        { "'mounts': [{'source': 'relative'}]", "mounts[0].source", NULL },
        { "'mounts': [{'source': '/a/../b'}]", "mounts[0].source", NULL },
        { "'mounts': ['/a:/b']", "mounts[0].source", NULL },
        { "'mounts': [{'source': '/a', 'target': '/proc'}]", "mounts[0].target", NULL },
        { "'mounts': [{'source': '/a'}], 'volumes': [{'name': 'v', 'target': '/a/'}]",
          "volumes[0].target", NULL },
        { "'volumes': [{'name': '../v', 'target': '/a'}]", "volumes[0].name", NULL },
        { "'read_only': 'yes'", "read_only", NULL },
        { "'egress': ['not a name']", "egress", NULL },
        { "'egress': false", "egress", NULL },
        { "'sessions': 'many'", "sessions", NULL },
        { "'idle_timeout': 60", "idle_timeout", NULL },
        { "'tools': {'denied': ['x']}", "tools.denied", NULL },
        { "'tools': ['x']", "tools must be an object", NULL },
        { "'health_check': {'path': '/a b'}", "health_check.path", NULL },
        { "'env': {}", NULL, "environment" },
        { "'type': 'podman'", NULL, "podman" },
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        AUTO_FREE char *text = str_format("{'image': 'a', %s}", cases[i].members);
        AUTO_PARSED struct parsed p = parse(text);

        if ((cases[i].error ? !strstr(p.errors, cases[i].error) : *p.errors) ||
            (cases[i].warning ? !strstr(p.warnings, cases[i].warning) : *p.warnings))
            fail_msg("%s: errors \"%s\", warnings \"%s\"", text, p.errors, p.warnings);
    }
}

static void test_all_faults_come_at_once(UNUSED void **state)
{
    AUTO_PARSED struct parsed p = parse("{'port': -1, 'cmd': 1, 'environment': 1}");

    assert_int_equal(p.faults.errors.len, 4);
}

static void test_equal_specs_have_equal_text(UNUSED void **state)
{
    AUTO_PARSED struct parsed a = parse("{'image': 'a', 'environment': {'X': '1', 'Y': '2'}}");
    AUTO_PARSED struct parsed b =
        parse("{'environment': {'Y': '2', 'X': '1'}, 'available_tools': [1], 'image': 'a'}");

    assert_string_equal(a.spec.text, b.spec.text);
}

static void test_no_value_of_a_variable_is_shown(UNUSED void **state)
{
    AUTO_PARSED struct parsed p =
        parse("{'image': 'a', 'environment': {'A': 'marker', 'B=marker': '', 'C': ['marker']},"
              " 'env_vars': {'D': 'marker'}, 'env': {'E': 'marker'}, 'auth_value': 'marker'}");
    AUTO_JSON cJSON *json = spec_to_public_json(&p.spec);
    AUTO_FREE char *shown = cJSON_PrintUnformatted(json);

    assert_contains(shown, "\"D\":");
    assert_null(strstr(shown, "marker"));
    assert_null(strstr(p.errors, "marker"));
    assert_null(strstr(p.warnings, "marker"));
}

static void test_remote_faults(UNUSED void **state)
{
    static const struct {
        const char *members, *error;
    } cases[] = {
        { "'url': 'https://[2001:db8::1]:8443/${secret:A}?b', 'headers': {'A-1': 'b c'}", NULL },
        { "'url': 'HTTP://localhost:8080', 'transport': 'sse', 'headers': null", NULL },
        { "'url': 7", "url is required" },
        { "'url': 'file:///etc/passwd'", "url is required" },
        { "'url': 'https://a/hunter2 b'", "has a space" },
        { "'url': 'https://me:hunter2@a/'", "has a login" },
        { "'url': 'https://a${secret:B}/'", "only in its path" },
        { "'url': 'https://a:65536/'", "bad host or port" },
        { "'url': 'https:///mcp'", "bad host or port" },
        { "'url': 'https://a', 'headers': ['A: hunter2']", "headers must be an object" },
        { "'url': 'https://a', 'headers': {'A: hunter2': ''}", "not a header's name" },
        { "'url': 'https://a', 'headers': {'A': 'hunter2\\r\\nB: c'}", "line break" },
        { "'url': 'https://a', 'headers': {'host': 'b'}", "set for each request" },
        { "'url': 'https://a', 'headers': {'A': '1', 'a': '2'}", "twice" },
        { "'url': 'https://a/${user_secret:B}', 'per_user': false", "cannot be false" },
        { "'url': 'https://a', 'user_secrets': {'B': {}}", "user_secrets.B is not used" },
        { "'url': 'https://a/${user_secret:B}', 'user_secrets': {'B': {'host': 'a.b'}}",
          "user_secrets.B.host is unknown" },
        { "'url': 'https://a/${user_secret:B}', 'user_secrets': {'B': {'header': 'X'}}",
          "needs 1 to 16 hosts" },
        { "'url': 'https://a/${user_secret:B}', 'user_secrets': {'B': 'a.b'}", "an object" },
        { "'url': 'https://a', 'environment': {'LD_PRELOAD': 'b'}", "environment is not for" },
        { "'url': 'https://a.b:8443/c', 'oauth': true, 'headers': {'A': 'b'}", NULL },
        { "'url': 'https://a.b', 'oauth': {'client_id': 'c', 'client_secret': '${secret:D}', "
          "'issuer': 'https://e.f'}",
          NULL },
        { "'url': 'https://a.b', 'oauth': {'issuer': 'e.f'}", "oauth.issuer must be" },
        { "'url': 'https://a.b', 'oauth': {'client_id': 'c', 'client_secret': 'hunter2'}",
          "not the value" },
        { "'url': 'https://a.b', 'oauth': {'clientSecret': 'hunter2'}", "is unknown" },
        { "'url': 'https://a.b', 'oauth': 'yes'", "oauth must be true" },
        { "'url': 'http://a.b', 'oauth': true", "starts with https" },
        { "'url': 'https://a.b/${secret:C}', 'oauth': true", "has no secret" },
        { "'url': 'https://203.0.113.1', 'oauth': true", "no address" },
        { "'url': 'https://a.b', 'oauth': true, 'headers': {'authorization': 'c'}", "remove that" },
        { "'url': 'https://a.b/${user_secret:OAUTH_ACCOUNT}'", "use another" },
        { "'url': 'https://a', 'transport': 'stdio'", "transport must be" },
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        AUTO_FREE char *text = str_format("{'type': 'remote', %s}", cases[i].members);
        AUTO_PARSED struct parsed p = parse(text);

        if (cases[i].error ? !strstr(p.errors, cases[i].error) : p.faults.invalid || *p.warnings)
            fail_msg("%s: said \"%s\" and \"%s\"", text, p.errors, p.warnings);
        assert_null(strstr(p.errors, "hunter2"));
    }

    AUTO_PARSED struct parsed p =
        parse("{'type': 'remote', 'url': 'https://a.b', "
              "'oauth': {'client_id': 'c', 'client_secret': '${secret:D}'}}");
    assert_false(p.faults.invalid);
    assert_non_null(strstr(p.warnings, "oauth.issuer"));
}

static void test_masks(UNUSED void **state)
{
    static const struct {
        const char *text, *want;
    } cases[] = {
        { "plain production", "plain production" }, { "a hunter22 b", "a [secret] b" },
        { "hunter2222xyz!", "[secret]!" },          { "second-line", "[secret]" },
        { "key=literal-key", "key=[secret]" },
    };
    AUTO_PARSED struct parsed p =
        parse("{'image': 'a', 'environment': {'API_KEY': 'literal-key', 'MODE': 'production'}}");
    AUTO_STRV struct strv secrets = { 0 }, masks = { 0 };

    assert_int_equal(strv_split(&secrets, "hunter22,222xyz,first-line\r\nsecond-line", ","), 0);
    assert_int_equal(masks_collect(&p.spec, &secrets, &masks), 0);
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        AUTO_BUF struct buf out = { 0 };
        size_t len = strlen(cases[i].text);

        assert_int_equal(masks_apply(&masks, cases[i].text, len, len, &out), len);
        assert_string_equal(out.data, cases[i].want);
    }

    AUTO_BUF struct buf cut = { 0 };
    assert_int_equal(masks_apply(&masks, "a hunter22 b", 12, 4, &cut), 10);
    assert_string_equal(cut.data, "a [secret]");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_field),
        cmocka_unit_test(test_transport),
        cmocka_unit_test(test_each_fault_names_its_field),
        cmocka_unit_test(test_all_faults_come_at_once),
        cmocka_unit_test(test_equal_specs_have_equal_text),
        cmocka_unit_test(test_no_value_of_a_variable_is_shown),
        cmocka_unit_test(test_remote_faults),
        cmocka_unit_test(test_masks),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
