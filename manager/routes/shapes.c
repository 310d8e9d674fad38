#include "manager/routes/shapes.h"

#define STATUS "validating|starting|running|stopping|stopped|error"
#define STATE                                                         \
    "validating|pulling|installing|starting|running|dozing|sleeping|" \
    "restarting|failed|stopped|stopping"
#define GRANTS                                                                 \
    "memory? cpus? pids?:integer instances?:integer running?:integer egress? " \
    "disk? host_ports?:[integer] "                                             \
    "mounts?:[string] members?:[string] managers?:[string]"
#define GATHERED " unreachable_hosts?:[string] moving_workspaces?:[string]"
#define COUNTS(of)                                                                                 \
    "total_" of ":integer healthy_" of ":integer unhealthy_" of ":integer stopped_" of ":integer " \
    "running_" of ":integer error_" of ":integer "

const struct openapi_shape openapi_shapes[] = {
    { "Error", "A refusal. One by the validator also has the members of Validation.",
      "error code:integer message error_description? errors?:[string]" },
    { "Done", "A confirmation, which also names its object.", "message" },
    { "Liveness", "The daemon.",
      "status version containers_running:integer timestamp:time uptime" },

    { "Spec", "What to run. In a reply, variables have no values.",
      "type?:docker|command|remote|url|bundle url? headers?:object image? port?:integer "
      "command?:any args?:[string] "
      "cmd?:[string] entrypoint?:any user? working_dir? transport? environment?:object "
      "env_vars?:[string] labels?:object resources?:Resources mounts?:[Mount] volumes?:[Volume] "
      "read_only?:boolean own_files?:boolean egress?:any sessions? tools?:ToolPolicy "
      "access?:[Access] "
      "mcp_path? sse_path? idle_timeout? doze_after?" },
    { "Resources", "An instance's limits, such as 512m and 0.5.",
      "memory_limit?:any cpu_limit?:any pids_limit?:any disk_limit?:any" },
    { "Mount", "A host file or directory.", "source target? writable?:boolean" },
    { "Volume", "A persistent directory of the workspace.", "name target" },
    { "ToolPolicy", "Which tools may be listed and called.",
      "allow?:[string] deny?:[string] pin?:boolean" },
    { "Access", "Members who may call an instance, as user:NAME or group:NAME.",
      "who tools?:[string]" },
    { "Definition", "An instance. The members after json_spec override parts of it.",
      "instance_id? name? service_name? workspace_id? json_spec?:Spec image? port?:integer "
      "command?:[string] environment?:object resources?:object grants?:Grants" },
    { "Change", "One field that differs. A value that is absent on one side is left out.",
      "field from?:any to?:any" },
    { "ExportedInstance", "A definition. With omitted, which says why, it has no spec.",
      "instance_id name service_name? workspace_id stopped:boolean omitted? json_spec?:Spec" },
    { "ExportedInstances", "Those that the caller may see.",
      "instances:[ExportedInstance] total:integer" },
    { "Instance", "An instance. The status is in AgentArea's words, and the state in finer ones.",
      "id instance_id name service_name slug workspace_id type status:" STATUS " state:" STATE " "
      "health_status:healthy|unhealthy error? restarts:integer image port:integer url? "
      "internal_url? environment?:object labels:object limits?:object sandbox?:object "
      "usage?:object mcp?:object json_spec:Spec revision:integer created_at:time updated_at:time "
      "warnings?:[string]" },
    { "Instances", "The instances that the caller may see.",
      "instances:[Instance] total:integer" GATHERED },
    { "Revision", "What an instance ran. changed names what differs from the one before.",
      "revision:integer current:boolean created_at:time image? image_digest? package? "
      "changed?:[string] changes?:[Change] json_spec:Spec" },
    { "Revisions", "An instance's last revisions, newest first.",
      "revisions:[Revision] total:integer" },
    { "Rollback", "Without a revision, the one before the present.", "revision?:integer" },
    { "Version", "What a spec's tag and package stand for.", "image_digest? package?" },
    { "Update", "What an update would bring. withheld is there if the new tools were listed.",
      "instance_id name workspace_id update_available:boolean current:Version latest:Version "
      "trial_error? withheld?:[Pin]" },
    { "Validation", "Every fault of a definition.",
      "valid:boolean errors:[string] warnings:[string] image_exists:boolean can_pull:boolean "
      "estimated_size timestamp:time" },

    { "Health", "The last check. response_time is in nanoseconds.",
      "healthy:boolean status:" STATUS " http_reachable:boolean response_time:integer instance_id "
      "container_id service_name error? details:object timestamp:time" },
    { "Healths", "Without instance_id in the query.",
      "health_checks:[Health] total:integer" GATHERED },
    { "Check", "The last check, in short. service_name is the display name.",
      "healthy:boolean container_status:" STATUS " http_reachable:boolean response_time_ms:integer "
      "container_id service_name slug url timestamp:time" },
    { "Checks", "Without service in the query.", "health_checks:[Check] total:integer" GATHERED },
    { "Containers", "Instances, each under its container name.",
      "containers:[Instance] total:integer" GATHERED },
    { "NewContainer", "With no workspace, an admin's container is isolated alone.",
      "service_name image port?:integer workspace_id? command?:[string] environment?:object "
      "labels?:object memory_limit? cpu_limit?" },
    { "ContainerHealth", "A container with its health.",
      "service status:" STATUS " healthy:boolean health container:Instance timestamp:time" },
    { "ContainerCheck", "A container's last check.", "service health_status:Check timestamp:time" },
    { "Monitoring", "Both sets of counts are the same.",
      COUNTS("containers") COUNTS("instances") "uptime timestamp:time" GATHERED },

    { "DataplaneError", "A refusal on a route of AgentArea's data plane.", "error" },
    { "DataplaneLiveness", "The daemon.", "status agent_id" },
    { "Reservation", "The limits of an instance that sets none.",
      "cpu_millicores:integer memory_bytes:integer" },
    { "Workload", "What AgentArea asks its data plane to run. Secrets are values in environment.",
      "instance_id name? service_name? workspace_id? image port?:integer entrypoint?:[string] "
      "command?:[string] environment?:object labels?:object resources?:object "
      "writable_paths?:[string] isolation_tier?:trusted|standard" },
    { "WorkloadStatus", "An instance of the data plane. The message says why it last failed.",
      "id name service_name status:starting|running|failed|stopped message? url internal_url image "
      "port:integer labels:object created_at:time updated_at:time" },
    { "WorkloadStatuses", "Every instance of the data plane.",
      "instances:[WorkloadStatus] total:integer" GATHERED },
    { "Sample", "What one sandbox has used. What the host cannot measure is absent.",
      "provider resource_kind resource_id incarnation_id workspace_id state observed_at:time "
      "started_at:time cpu_limit_nanocores:integer memory_limit_bytes:integer "
      "measurement_status:available|partial|unavailable measurement_reason? measurement_at?:time "
      "cpu_usage_ns?:integer memory_usage_bytes?:integer memory_metric?" },
    { "Samples", "One for each sandbox of the data plane.",
      "samples:[Sample] total:integer" GATHERED },

    { "Grants", "A member replaces one grant, and null takes it away.", GRANTS },
    { "Workspace", "A tenant, with its host uid and its grants.",
      "id uid:integer instance_count:integer " GRANTS " effective_egress solitary:boolean "
      "removing:boolean created_at:time" },
    { "Workspaces", "Those that the caller may see.",
      "workspaces:[Workspace] total:integer" GATHERED },
    { "GrantsOutlook", "kept names the grants that are set, and that the patch does not name.",
      "result:created|updated|unchanged changes:[Change] kept:[string]" },
    { "ExportedWorkspace", "A workspace, with the grants that are set.", "id omitted? " GRANTS },
    { "ExportedWorkspaces", "Those that the caller may see.",
      "workspaces:[ExportedWorkspace] total:integer" },
    { "StoredVolume", "It is in use while the spec of an instance names it.",
      "workspace_id name size_bytes:integer instances:[string]" },
    { "Volumes", "Those that the caller may see.",
      "volumes:[StoredVolume] total:integer" GATHERED },
    { "InstanceStorage", "What an instance has written, without its volumes.",
      "instance_id workspace_id files_bytes:integer logs_bytes:integer" },
    { "WorkspaceStorage", "Its total, `disk`, covers all of this but the logs.",
      "workspace_id files_bytes:integer volumes_bytes:integer unused_volumes_bytes:integer "
      "packages_bytes:integer copies_bytes:integer logs_bytes:integer total_bytes:integer disk?" },
    { "HostStorage", "What is no workspace's, and the sum of everything.",
      "images_bytes:integer audit_bytes:integer other_bytes:integer total_bytes:integer" },
    { "Storage", "Only the admin gets the host, and only without a filter.",
      "workspaces:[WorkspaceStorage] instances:[InstanceStorage] host?:HostStorage" GATHERED },
    { "BackupKey", "Without one, the key is in the backup, which then travels in frames.", "key?" },
    { "SecretValue", "At most 64 KiB. With neither hosts nor unbind, a binding stays as it is.",
      "value hosts?:[string] header? query? unbind?:boolean" },
    { "Secret", "No route returns the value. The stale instances run on an old one.",
      "workspace_id name updated_at:time hosts?:[string] header? query? used_by:[string] "
      "stale:[string] warnings?:[string]" },
    { "SecretRemoved", "With the instances that it breaks.",
      "message name used_by:[string] warnings?:[string]" },
    { "Secrets", "Those that the caller may see.", "secrets:[Secret] total:integer" GATHERED },
    { "NewToken", "Without instances, it reaches the whole workspace.",
      "workspace_id? name? role?:call|manage instances?:[string] user? expires_in?" },
    { "OwnToken", "It lasts 90d unless expires_in says otherwise.",
      "name? role?:call|manage expires_in?" },
    { "Token",
      "The token itself is only in the reply to its creation. The sponsor is the person who made "
      "it, directly or through other tokens, and whose removal revokes it.",
      "id name workspace_id? role:call|manage instances:[string] created_at:time token? "
      "user? created_by? sponsor? expired:boolean expires_at?:time last_used_at?:time "
      "warnings?:[string]" },
    { "Caller", "The workspace is absent for the admin, and empty for one who manages several.",
      "name workspace_id?" },
    { "Tokens", "Those that the caller may see.", "tokens:[Token] total:integer" },
    { "User", "A person, with the groups of their last sign-in.",
      "name status:active|removed groups:[string] tokens:integer last_seen_at?:time "
      "removed_at?:time" },
    { "Users", "Everyone who is known.", "users:[User] total:integer" },
    { "Me",
      "The caller. url has all of their servers, which total counts. The issuer is there with "
      "sign-in.",
      "id name user? groups:[string] admin:boolean signed_in:boolean expires_at?:time "
      "url issuer? workspaces:[Membership] servers:[Server] total:integer" GATHERED },
    { "Membership", "The caller's role in a workspace.", "id role:call|manage|admin" },
    { "Server", "An instance that the caller may use. Without allowed_tools, all of it.",
      "instance_id name slug workspace_id status:" STATUS " state:" STATE " url? "
      "allowed_tools?:[string] per_user:boolean secrets:[UserSecret] lacks:[string] runs? egress? "
      "revision?:integer own_state?:" STATE " own_error?" },
    { "UserSecret", "What a server asks of a person. With no hosts, it gets the value itself.",
      "name description? state:missing|suspended|set hosts:[string] header? query? "
      "oauth?:boolean updated_at?:time" },
    { "Consent", "The page to send the person to, and what to keep until they are back.",
      "url state voucher" },
    { "ConsentAnswer", "The voucher, and the parameters that the person came back with.",
      "voucher code state iss?" },
    { "UserSecretValue", "A value, or agree to keep the last. Another revision than this gets 409.",
      "value? agree?:boolean revision?:integer" },

    { "Command", "The connection is upgraded, and then carries frames.", "argv:[string]" },
    { "Copy", "The connection is upgraded, and its frames then carry a parcel.",
      "direction:in|out path name?" },
    { "Pin", "A tool's approved definition, and the one that waits for approval.",
      "tool state approved?:object pending?:object" },
    { "Pins", "An instance's pinned tools.", "pins:[Pin] total:integer" },
    { "Approval", "The tools to approve, each with the hash that was shown.", "tools?:any" },
    { "Approved", "The tools that were approved.", "approved:[string]" },
    { "Pull", "With progress, the reply is a stream of JSON lines.",
      "reference workspace_id? if_missing?:boolean progress?:boolean" },
    { "Import", "The connection is upgraded, and then carries the archive.", "reference" },
    { "Image", "A stored image.",
      "reference digest workspace_id? origin:import|registry current:boolean size_bytes:integer "
      "layers:integer instances:integer stored_at:time" },
    { "Images", "Every stored image.", "images:[Image] total:integer" },
    { "Removed", "The images that were removed.", "removed:[object] freed_bytes:integer" },
    { 0 },
};

const struct openapi_shape openapi_fleet_shapes[] = {
    { "Fleet", "As its database has it.", "hosts:[Host] cells:[Cell] workspaces:[Placement]" },
    { "Host", "A daemon. last_seen is in seconds since 1970.",
      "name state:up|silent address upstream release last_seen:integer cells:integer "
      "workspaces:integer instances:integer running:integer capacity:integer" },
    { "Cell", "Workspaces that move together. Its state is \"held\" or \"no task\".",
      "name state host? job? epoch:integer dedicated:boolean workspaces:integer "
      "instances:integer" },
    { "Placement", "Where a workspace is. waits says what for, and trouble why.",
      "id cell host epoch:integer instances:integer bound_for? volumes_host? waits? trouble?" },
    { "Claim", "The cell's key, and the job whose task asks.", "key job" },
    { "Held", "The epoch at which this host has the cell.", "epoch:integer" },
    { "Waiting", "A workspace of the cell.", "workspace_id trouble?" },
    { "CellReport", "Workspaces that are on their way, that do not fit, and that cannot leave.",
      "coming:[Waiting] refused:[Waiting] anchored:[Waiting]" },
    { "Move", "The workspace's own cell calls a move off.", "cell" },
    { 0 },
};

const struct openapi_operation openapi_operations[] = {
    { "GET /health", 200, "Liveness" },
    { "GET /openapi.json", 200, "object" },
    { "GET /metrics", 200, "text/plain" },
    { "GET /events", 200, "text/event-stream", .query = "workspace_id?" },
    { "GET /traefik/config", 200, "object" },

    { "GET /instances", 200, "Instances", .query = "workspace_id? usage?:boolean" },
    { "POST /instances", 201, "Instance", "Definition", "dry_run?:boolean" },
    { "POST /instances/validate", 200, "Validation", "Definition" },
    { "GET /instances/{id}", 200, "Instance" },
    { "PUT /instances/{id}", 200, "Instance", "Definition", "dry_run?:boolean values?:boolean" },
    { "DELETE /instances/{id}", 200, "Done" },
    { "POST /instances/{id}/restart", 200, "Instance" },
    { "POST /instances/{id}/update", 200, "Instance" },
    { "POST /instances/{id}/check", 200, "Update" },
    { "GET /instances/{id}/history", 200, "Revisions", .query = "values?:boolean" },
    { "POST /instances/{id}/rollback", 200, "Instance", "Rollback" },
    { "POST /instances/{id}/stop", 200, "Instance" },
    { "POST /instances/{id}/start", 200, "Instance" },
    { "GET /instances/{id}/logs", 200, "text/plain",
      .query = "tail?:integer follow?:boolean timestamps?:boolean workspace_id?" },

    { "POST /instances/{id}/exec", 101, .request = "Command" },
    { "POST /instances/{id}/attach", 101 },
    { "GET /instances/{id}/pins", 200, "Pins" },
    { "POST /instances/{id}/approve", 200, "Approved", "Approval" },
    { "GET /audit", 200, "application/x-ndjson",
      .query = "workspace? instance? type? token? user? method? tool? outcome? since? until? "
               "tail?:integer follow?:boolean" },
    { "GET /mcp", 200, "text/event-stream" },
    { "POST /mcp", 200, "any", "any" },
    { "DELETE /mcp", 200 },
    { "GET /mcp/{slug}/{path}", 200, "text/event-stream" },
    { "POST /mcp/{slug}/{path}", 200, "any", "any" },
    { "DELETE /mcp/{slug}/{path}", 200 },
    { "GET /.well-known/oauth-protected-resource/mcp/{slug}/{path}", 200, "object" },

    { "GET /images", 200, "Images", .query = "reference?" },
    { "DELETE /images", 200, "Removed", .query = "reference" },
    { "POST /images/pull", 200, "Image", "Pull" },
    { "POST /images/import", 101, .request = "Import" },
    { "POST /images/prune", 200, "Removed" },

    { "GET /instances/health", 200, "Healths", .query = "instance_id?" },
    { "GET /instances/{id}/health", 200, "Health" },
    { "POST /instances/{id}/health", 200, "Health" },
    { "GET /instances/{id}/health/detailed", 200, "Health" },
    { "GET /containers", 200, "Containers" },
    { "POST /containers", 201, "Instance", "NewContainer" },
    { "POST /containers/validate", 200, "Validation", "Definition" },
    { "GET /containers/health", 200, "Checks", .query = "service?" },
    { "GET /containers/{service}", 200, "Instance" },
    { "DELETE /containers/{service}", 200, "Done" },
    { "GET /containers/{service}/health", 200, "ContainerHealth" },
    { "POST /containers/{service}/health", 200, "ContainerCheck" },
    { "GET /containers/{service}/health/detailed", 200, "Health" },
    { "GET /monitoring/status", 200, "Monitoring" },
    { "GET /monitoring/health-summary", 200, "Monitoring" },

    { "GET /healthz", 200, "DataplaneLiveness" },
    { "GET /dataplane/v1/reservation", 200, "Reservation" },
    { "GET /dataplane/v1/usage", 200, "Samples", .query = "resource_id?" },
    { "GET /dataplane/v1/instances", 200, "WorkloadStatuses" },
    { "POST /dataplane/v1/instances", 201, "WorkloadStatus", "Workload" },
    { "GET /dataplane/v1/instances/{id}", 200, "WorkloadStatus" },
    { "DELETE /dataplane/v1/instances/{id}", 204 },
    { "GET /dataplane/v1/instances/{id}/health", 200, "Health" },
    { "GET /dataplane/v1/instances/{id}/proxy/{path}", 200, "text/event-stream" },
    { "POST /dataplane/v1/instances/{id}/proxy/{path}", 200, "any", "any" },
    { "DELETE /dataplane/v1/instances/{id}/proxy/{path}", 200 },

    { "GET /workspaces", 200, "Workspaces" },
    { "GET /workspaces/{workspace}", 200, "Workspace" },
    { "PUT /workspaces/{workspace}", 200, "Workspace", "Grants" },
    { "DELETE /workspaces/{workspace}", 200, "Done" },
    { "POST /workspaces/{workspace}/check", 200, "GrantsOutlook", "Grants" },
    { "GET /export/workspaces", 200, "ExportedWorkspaces", .query = "workspace_id?" },
    { "GET /export/instances", 200, "ExportedInstances", .query = "workspace_id? values?:boolean" },
    { "POST /workspaces/{workspace}/backup", 101, .request = "BackupKey" },
    { "POST /workspaces/{workspace}/restore", 101, .request = "BackupKey" },
    { "GET /storage", 200, "Storage", .query = "workspace_id?" },
    { "GET /volumes", 200, "Volumes", .query = "workspace_id?" },
    { "DELETE /workspaces/{workspace}/volumes/{name}", 200, "Done" },
    { "POST /instances/{id}/cp", 101, .request = "Copy" },
    { "GET /secrets", 200, "Secrets", .query = "workspace_id?" },
    { "PUT /workspaces/{workspace}/secrets/{name}", 200, "Secret", "SecretValue" },
    { "DELETE /workspaces/{workspace}/secrets/{name}", 200, "SecretRemoved" },
    { "GET /caller", 200, "Caller" },
    { "GET /tokens", 200, "Tokens", .query = "workspace_id?" },
    { "POST /tokens", 201, "Token", "NewToken" },
    { "GET /tokens/{token_id}", 200, "Token" },
    { "DELETE /tokens/{token_id}", 200, "Done" },
    { "GET /users", 200, "Users" },
    { "PUT /users/{name}", 200, "Done" },
    { "DELETE /users/{name}", 200, "Done" },
    { "GET /me", 200, "Me" },
    { "PUT /me/secrets/{instance}/{name}", 200, "Server", "UserSecretValue" },
    { "DELETE /me/secrets/{instance}/{name}", 200, "Done" },
    { "POST /me/accounts/{instance}", 200, "Consent" },
    { "PUT /me/accounts/{instance}", 200, "Server", "ConsentAnswer" },
    { "GET /me/tokens", 200, "Tokens" },
    { "POST /me/tokens", 201, "Token", "OwnToken" },
    { "DELETE /me/tokens/{token_id}", 200, "Done" },

    { "GET /fleet", 200, "Fleet" },
    { "PUT /fleet/cells/{cell}", 200, "Held", "Claim" },
    { "GET /fleet/cells/{cell}", 200, "CellReport", .query = "epoch:integer" },
    { "PUT /fleet/moves/{name}", 200, "object", "Move" },
    { "POST /workspaces/{workspace}/recover", 200, "object" },
    { 0 },
};
