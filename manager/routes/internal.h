/* What the files of this folder share. */
#pragma once

#include "manager/api/listing.h"
#include "manager/lifecycle/instances.h"

MUST_USE int approval_add_routes(struct manager *manager, struct error *err);
MUST_USE int backup_add_routes(struct manager *manager, struct error *err);
MUST_USE int console_add_routes(struct manager *manager, struct error *err);
MUST_USE int containers_add_routes(struct manager *manager, struct error *err);
MUST_USE int dataplane_add_routes(struct manager *manager, struct error *err);
MUST_USE int exec_add_routes(struct manager *manager, struct error *err);
MUST_USE int export_add_routes(struct manager *manager, struct error *err);
MUST_USE int health_add_routes(struct manager *manager, struct error *err);
MUST_USE int image_add_routes(struct manager *manager, struct error *err);
MUST_USE int instance_add_routes(struct manager *manager, struct error *err);
MUST_USE int me_add_routes(struct manager *manager, struct error *err);
MUST_USE int metrics_add_routes(struct manager *manager, struct error *err);
MUST_USE int openapi_add_routes(struct manager *manager, struct error *err);
MUST_USE int secrets_add_routes(struct manager *manager, struct error *err);
MUST_USE int storage_add_routes(struct manager *manager, struct error *err);
MUST_USE int token_add_routes(struct manager *manager, struct error *err);
MUST_USE int traefik_add_routes(struct manager *manager, struct error *err);
MUST_USE int users_add_routes(struct manager *manager, struct error *err);
MUST_USE int workspace_add_routes(struct manager *manager, struct error *err);

/* Aborts the requests that wait for a fetcher. */
void image_end_calls(struct manager *manager);

/* The same for those that wait for the launcher to measure or delete files. */
void storage_end_calls(struct manager *manager);

/* Cuts off the backups and restores of workspaces. */
void backup_end_all(struct manager *manager);

/* Refuses grants that this host cannot honour. */
struct settings;
struct workspace_grants;
MUST_USE int grants_check_on_host(const struct settings *settings,
                                  const struct workspace_grants *grants, struct error *err);

/* For a person whom another host has removed. Harmless a second time. */
struct person;
bool users_has_belongings(struct manager *manager, const struct person *person);
void users_end_belongings(struct manager *manager, const struct person *person);

void token_revoke_and_disconnect(struct manager *manager, struct token *token);
/* How many of the tokens that the caller may see are meant. Gives one of them, borrowed. */
size_t tokens_resolve(const struct api_request *req, const char *id_or_name,
                      struct token **ret_token);
/* Revokes, in memory, the tokens of a workspace whose rows have been deleted. */
void tokens_revoke_workspace(struct manager *manager, const struct workspace *workspace);

void instance_log_handle_get(struct api_request *req);

/* Answers 400 and returns false if the id, a name or the workspace in a body is not a string. */
bool check_identity_strings(struct api_request *req, const cJSON *body);

/* AgentArea's Status object with our additions, and its labels alone. NULL for want of memory. */
cJSON *instance_to_json(const struct instance *instance, bool with_usage);
cJSON *instance_labels_to_json(const struct instance *instance);

/* AgentArea's Health object, and its usage Sample for a sandbox that has started. The same. */
cJSON *health_to_json(const struct instance *instance);
cJSON *sample_to_json(const struct instance *instance);

/* Finds an instance by its id, name or service name, or answers 404 container_not_found. */
struct instance *container_for_request(struct api_request *req, const char *service);

/* AgentArea's Container object, or NULL for want of memory. */
cJSON *container_to_json(const struct instance *instance);

/* Iterates over the instances that the caller may see: pass NULL for the first. */
struct instance *visible_next(const struct api_request *req, const struct instance *previous);

/* Answers with them all. The listing's keys are the instances', which unlike ids never pass to
 * another workspace. */
void reply_visible(struct api_request *req, struct api_listing *listing);

/* Answers 403 and returns false if the query has `values`, and the caller is not the admin. */
bool check_values_request(struct api_request *req);

/* What differs between two objects with sorted keys, either of which may be NULL. Without values,
 * they are specs. NULL for want of memory. */
cJSON *diff_to_json(const cJSON *before, const cJSON *after, bool with_values);

/* approval.c */
struct approval;
cJSON *approval_to_json(const char *tool, const struct approval *pin);

/* revisions.c */
struct order_outcome;
void revisions_handle_get(struct api_request *req);
cJSON *revisions_check_to_json(const struct order_outcome *outcome);

/* me.c */
/* `tools` is as for principal_may_call(). */
bool me_may_call(const struct api_request *req, const struct instance *instance, struct buf *tools);
/* An instance as one who may call it sees it. NULL for want of memory. */
cJSON *me_server_to_json(const struct api_request *req, const struct instance *instance);

/* me_secrets.c */
/* Adds what the instance asks of the caller, and how their own copy fares. */
bool me_add_needs(const struct api_request *req, const struct instance *instance, cJSON *to);
void me_handle_put_secret(struct api_request *req);
void me_handle_delete_secret(struct api_request *req);
/* The instance that a person's request names. NULL once it has answered. */
struct instance *me_parent_for_request(struct api_request *req);
/* Commits a change of their secrets, and answers. `result` and `err` are that change's. */
struct store_batch;
void me_conclude_change(struct api_request *req, struct store_batch *batch, int result,
                        struct error *err);

/* me_accounts.c */
void me_handle_begin_account(struct api_request *req);
void me_handle_finish_account(struct api_request *req);
void me_handle_callback(struct api_request *req);

/* Where Traefik reaches this host: a new string, or NULL. */
struct settings;
char *traefik_upstream_url(const struct settings *s);
/* The key of a router for names, and for instances that are newer than Traefik's last poll. */
#define TRAEFIK_CATCH_ALL ""
/* Answers with a router for each key of the listing, which is ID or HOST/ID. `hosts` has each
 * host's URL, and may be NULL. */
void traefik_reply(struct api_request *req, const cJSON *hosts, struct api_listing *listing);
