#include "manager/core/web.h"

#include "base/str.h"

static int on_progress(void *stopping, UNUSED curl_off_t a, UNUSED curl_off_t b,
                       UNUSED curl_off_t c, UNUSED curl_off_t d)
{
    return *(atomic_bool *)stopping;
}

bool web_client_init(struct web_client *client, long timeout_ms, const char *authorities,
                     atomic_bool *stopping)
{
    CURL *curl = client->curl = curl_global_init(CURL_GLOBAL_DEFAULT) ? NULL : curl_easy_init();

    authorities = authorities ?: getenv("SSL_CERT_FILE");
    return curl && !curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https") &&
           !curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->why) &&
           !curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L) &&
           !curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L) &&
           !curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, timeout_ms) &&
           !curl_easy_setopt(curl, CURLOPT_USERAGENT, "bulkhead") &&
           !curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress) &&
           !curl_easy_setopt(curl, CURLOPT_XFERINFODATA, stopping) &&
           !curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L) &&
           (str_empty(authorities) || !curl_easy_setopt(curl, CURLOPT_CAINFO, authorities));
}

void web_client_done(struct web_client *client)
{
    curl_easy_cleanup(take_ptr(client->curl));
}

const char *web_client_explain(const struct web_client *client, CURLcode code)
{
    return *client->why ? client->why : curl_easy_strerror(code);
}
