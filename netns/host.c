#include "netns/host.h"

#include <linux/rtnetlink.h>
#include <netlink/msg.h>

#include "netns/link.h"

struct host_routes {
    struct nl_sock *sock;
};

DEFINE_CLEANUP(struct nl_msg *, nlmsg_free)

int host_routes_open(struct host_routes **ret, struct error *err)
{
    AUTO_FREE struct host_routes *routes = calloc(1, sizeof(*routes));
    if (!routes)
        return error_oom(err);

    const int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE);
    if (fd < 0)
        return error_set(err, errno, "open the host's routing table");
    if (link_open(fd, &routes->sock, err) < 0)
        return error_wrap(err, "open the host's routing table");

    nl_socket_disable_auto_ack(routes->sock);
    *ret = take_ptr(routes);
    return 0;
}

void host_routes_free(struct host_routes *routes)
{
    if (!routes)
        return;
    nl_socket_free(routes->sock);
    free(routes);
}

static int route_type_from_errno(int code)
{
    /* No route at all, or one of the types unreachable, prohibit and blackhole. */
    const bool unreachable = code == ENETUNREACH || code == EHOSTUNREACH || code == EACCES ||
                             code == EINVAL || code == EOPNOTSUPP;
    return unreachable ? RTN_UNREACHABLE : RTN_UNSPEC;
}

/* Returns an RTN_* value: RTN_UNSPEC if the kernel could not be asked. */
static int route_type(struct host_routes *routes, const struct address *address)
{
    const int size = address_is_ipv4(address) ? 4 : 16;
    struct rtmsg header = { .rtm_family = size == 4 ? AF_INET : AF_INET6, .rtm_dst_len = size * 8 };

    CLEANUP(nlmsg_freep) struct nl_msg *request = nlmsg_alloc_simple(RTM_GETROUTE, 0);
    if (!request || nlmsg_append(request, &header, sizeof(header), NLMSG_ALIGNTO) < 0 ||
        nla_put(request, RTA_DST, size, address->bytes + sizeof(address->bytes) - size) < 0 ||
        nl_send_auto(routes->sock, request) < 0)
        return RTN_UNSPEC;

    /* Only the start of the one answer matters, and libnl would blur its errno. */
    struct {
        struct nlmsghdr header;
        union {
            struct rtmsg route;
            int error;
        };
    } answer;
    if (recv(nl_socket_get_fd(routes->sock), &answer, sizeof(answer), 0) != sizeof(answer) ||
        answer.header.nlmsg_seq != nlmsg_hdr(request)->nlmsg_seq)
        return RTN_UNSPEC;
    if (answer.header.nlmsg_type == NLMSG_ERROR)
        return route_type_from_errno(-answer.error);
    return answer.route.rtm_type;
}

static bool is_own(struct host_routes *routes, const struct address *address)
{
    const int type = route_type(routes, address);
    return type != RTN_UNICAST && type != RTN_UNREACHABLE;
}

enum address_kind host_classify(struct host_routes *routes, const struct address *address)
{
    const enum address_kind kind = address_classify(address);
    if (kind != ADDRESS_PUBLIC && kind != ADDRESS_PRIVATE)
        return kind;

    const struct address carried = address_translate(address);
    if (is_own(routes, address) || (!address_equal(&carried, address) && is_own(routes, &carried)))
        return ADDRESS_OWN;
    return kind;
}

bool host_can_reach(struct host_routes *routes, const struct address *address)
{
    return route_type(routes, address) != RTN_UNREACHABLE;
}
