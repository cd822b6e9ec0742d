// The floor: one read and one write for each request, with no parsing and no lookup.
// Usage: bare PORT RESPONSE_FILE keep|close
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_FDS = 4096, BATCH = 256 };

static char *response;
static size_t length, unsent[MAX_FDS];
static int poller, closes;

static void check(int ok, const char *what) {
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static void watch(int operation, int fd, unsigned events) {
    struct epoll_event event = {.events = events, .data.fd = fd};
    check(epoll_ctl(poller, operation, fd, &event) == 0, "epoll_ctl");
}

// Returns whether the connection stays open.
static int serve(int fd) {
    int was_blocked = unsent[fd] > 0;
    if (!was_blocked) {
        // On loopback a request arrives whole, and wrk sends one at a time.
        char request[8192];
        ssize_t got = recv(fd, request, sizeof request, 0);
        if (got <= 0) return got < 0 && errno == EAGAIN;
        unsent[fd] = length;
    }
    ssize_t sent = send(fd, response + length - unsent[fd], unsent[fd], MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) return 0;
    if (sent > 0) unsent[fd] -= sent;
    int is_blocked = unsent[fd] > 0;
    if (is_blocked != was_blocked) watch(EPOLL_CTL_MOD, fd, is_blocked ? EPOLLOUT : EPOLLIN);
    return is_blocked || !closes;
}

int main(int argc, char **argv) {
    check(argc == 4, "usage: bare PORT RESPONSE_FILE keep|close");
    closes = strcmp(argv[3], "close") == 0;
    struct stat facts;
    int file = open(argv[2], O_RDONLY);
    check(file >= 0 && fstat(file, &facts) == 0, argv[2]);
    length = facts.st_size;
    response = malloc(length);
    check(response && read(file, response, length) == (ssize_t)length, argv[2]);

    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons(atoi(argv[1])),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), on = 1;
    // Accepted sockets inherit it.
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    check(bind(listener, (struct sockaddr *)&address, sizeof address) == 0, "bind");
    check(listen(listener, 4096) == 0, "listen");
    poller = epoll_create1(0);
    watch(EPOLL_CTL_ADD, listener, EPOLLIN);

    for (struct epoll_event events[BATCH];;) {
        int ready = epoll_wait(poller, events, BATCH, -1);
        for (int i = 0; i < ready; i++) {
            int fd = events[i].data.fd;
            if (fd != listener) {
                if (!serve(fd)) close(fd);
                continue;
            }
            while ((fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0) {
                check(fd < MAX_FDS, "too many connections");
                unsent[fd] = 0;
                watch(EPOLL_CTL_ADD, fd, EPOLLIN);
            }
        }
    }
}
