/* A configuration for Traefik's HTTP provider. Traefik only passes /mcp/ and its OAuth metadata on
 * to us: the sandboxes have no address that it could reach, and tokens and policies are checked
 * here. */
#include "base/str.h"
#include "manager/api/api.h"
#include "manager/core/manager.h"
#include "manager/routes/internal.h"
#include "worker/protocol.h"

#include <inttypes.h>

#define SERVICE "bulkhead"

char *traefik_upstream_url(const struct settings *s)
{
    if (s->traefik_upstream)
        return strdup(s->traefik_upstream);

    /* Not the public URL, which is often Traefik's own. */
    bool any = streq(s->server_host, "0.0.0.0") || streq(s->server_host, "::");
    const char *host = any ? "127.0.0.1" : s->server_host;
    return str_format(strchr(host, ':') ? "%s://[%s]:%" PRIu64 : "%s://%s:%" PRIu64,
                      s->tls_cert ? "https" : "http", host, s->server_port);
}

static bool add_service(cJSON *services, const char *name, const char *url)
{
    cJSON *service = name ? cJSON_AddObjectToObject(services, name) : NULL;
    cJSON *balancer = cJSON_AddObjectToObject(service, "loadBalancer");
    cJSON *server = cJSON_CreateObject();

    /* Whatever name Traefik goes by, we then see a Host that we know. */
    return json_add(cJSON_AddArrayToObject(balancer, "servers"), NULL, server) && url &&
           json_add_str(server, "url", url) && json_add_bool(balancer, "passHostHeader", false);
}

static char *print_services(const struct settings *settings, const cJSON *hosts)
{
    AUTO_JSON cJSON *services = cJSON_CreateObject();
    AUTO_FREE char *url = traefik_upstream_url(settings);
    bool ok = add_service(services, SERVICE, url);
    const cJSON *host;

    cJSON_ArrayForEach(host, hosts) {
        AUTO_FREE char *name = str_format(SERVICE "-%s", host->string);
        ok = ok && add_service(services, name, cJSON_GetStringValue(host));
    }
    return ok ? cJSON_PrintUnformatted(services) : NULL;
}

static bool add_router(cJSON *routers, const char *name, const char *rule, const char *service,
                       const char *entry_point)
{
    cJSON *router = name && rule ? cJSON_AddObjectToObject(routers, name) : NULL;

    return json_add_str(router, "rule", rule) && service &&
           json_add_str(router, "service", service) &&
           json_add_str(cJSON_AddArrayToObject(router, "entryPoints"), NULL, entry_point);
}

/* An id goes into a rule only if nothing in it can mean something there. */
static bool is_plain(const char *id)
{
    return !id[strspn(id, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-")];
}

static bool add_instance(const struct api_request *req, const char *key, cJSON *routers)
{
    const char *id = strrchr(key, '/') ? strrchr(key, '/') + 1 : key;
    AUTO_FREE char *service =
        str_format(SERVICE "%s%.*s", id > key ? "-" : "", id > key ? (int)(id - key - 1) : 0, key);
    AUTO_FREE char *name = str_format("mcp-%s", id);
    AUTO_FREE char *rule = str_format("Path(`/mcp/%s`) || PathPrefix(`/mcp/%s/`)", id, id);
    const char *entry_point = req->manager->settings.traefik_entrypoint;

    if (!*id)
        return add_router(routers, SERVICE,
                          "Path(`/mcp`) || PathPrefix(`/mcp/`) || PathPrefix(`" PROXY_METADATA_PATH
                          "/mcp/`)",
                          service, entry_point);
    return !is_plain(id) || add_router(routers, name, rule, service, entry_point);
}

void traefik_reply(struct api_request *req, const cJSON *hosts, struct api_listing *listing)
{
    AUTO_FREE char *services = print_services(&req->manager->settings, hosts);
    AUTO_FREE char *tail = services ? str_format("},\"services\":%s}}", services) : NULL;

    listing->head = "{\"http\":{\"routers\":{";
    listing->tail = tail;
    listing->add = add_instance;
    listing->incomplete |= !tail;
    api_reply_listing(req, listing);
    listing->tail = NULL;
}

/* On a single host, an instance's own router is there for Traefik's logs and metrics. */
static void handle_config(struct api_request *req)
{
    struct api_listing listing = { 0 };

    api_listing_add_key(&listing, TRAEFIK_CATCH_ALL);
    for (const struct instance *i = NULL; (i = instance_next(req->manager, i));)
        if (spec_needs_sandbox(&i->spec) && is_plain(i->id))
            api_listing_add_key(&listing, i->id);
    traefik_reply(req, NULL, &listing);
}

int traefik_add_routes(struct manager *manager, struct error *err)
{
    static const struct api_route routes[] = {
        { HTTP_METHOD_GET, "/traefik/config", API_ADMIN, handle_config,
          "Routers for Traefik's HTTP provider" },
    };

    return api_add_routes(manager, routes, ARRAY_LEN(routes), err);
}
