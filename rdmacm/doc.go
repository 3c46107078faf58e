// Package rdmacm connects queue pairs by IP address and port, through the
// kernel's RDMA connection manager. It does the work of librdmacm, and talks
// to programs that use it.
//
// [Dial] and [Listen] give a [Conn], whose device, GID and MTU follow from the
// route to the peer. The program makes its own protection domain and
// completion queues on [Conn.Device], and the package takes the queue pair
// through its states. There are no events to read: [Conn.Context] ends when
// the connection does, and its cause says why.
//
// The kernel accepts commands only under the credentials that opened
// /dev/infiniband/rdma_cm. Drop privileges before the program starts, not
// inside it.
package rdmacm
