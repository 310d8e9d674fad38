/* What the files of this folder share. */
#pragma once

#include "http/backend.h"
#include "http/router.h"
#include "manager/api/api.h"
#include "manager/peers/holder.h"
#include "manager/tenant/workspace.h"

/* Each request's. */
struct api_context {
    struct api_request request;
    struct token *token; /* held; the caller's */
    char workspace[WORKSPACE_ID_MAX + 1];
    struct share *share;
    TAILQ_ENTRY(api_context) link; /* in the share's queue */
    struct router_match match;

    /* A reply that waits until the change which it reports holds everywhere. */
    struct holders_wait wait;
    uint32_t slot; /* of the workspace whose instance it is about, or HOLDER_NO_SLOT */
    int status;
    char *reply;
};

bool api_holds_reply(struct api_request *req);
void api_show_observer(const struct api_request *req, int status, const struct cJSON *reply);

static inline struct api_context *context_of(const struct api_request *req)
{
    return req->http->context;
}
