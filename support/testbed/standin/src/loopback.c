/* Keeps a test's servers off the network, by turning a bind to every address into one to loopback.
 *
 * tf.distribute.Server runs anyone's graphs, and listens everywhere whatever address it is given.
 */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct in6_addr loopback_for(int socket) {
    int v6_only = 0;
    socklen_t size = sizeof v6_only;
    getsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &v6_only, &size);
    /* A socket for both families gets 127.0.0.1, which is the address that tests connect to. */
    struct in6_addr mapped = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
    return v6_only ? in6addr_loopback : mapped;
}

int bind(int socket, const struct sockaddr *address, socklen_t size) {
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    if (size >= sizeof v4 && address->sa_family == AF_INET) {
        v4 = *(const struct sockaddr_in *)address;
        if (v4.sin_addr.s_addr == htonl(INADDR_ANY)) v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, socket, &v4, sizeof v4);
    }
    if (size >= sizeof v6 && address->sa_family == AF_INET6) {
        v6 = *(const struct sockaddr_in6 *)address;
        if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) v6.sin6_addr = loopback_for(socket);
        return syscall(SYS_bind, socket, &v6, sizeof v6);
    }
    return syscall(SYS_bind, socket, address, size);
}
