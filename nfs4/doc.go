// Package nfs4 is a small NFSv4.1 client (RFC 8881), over RDMA or TCP. It needs
// no mount, root, rpcbind or MOUNT protocol.
//
// [Dial] returns a [Client], and [Client.FS] its files as an [io/fs.FS] that can
// also write. [FS.Get] and [FS.Put] are the fastest way to move whole files.
//
// Nothing is cached: each call asks the server. The client renews its lease,
// waits while the server is busy or in its grace period, and after a lost
// connection sends its calls again in their session slots, so that none runs
// twice. If the server restarts between such a call and its reply, the error of a
// call that changes a name matches [oncrpc.ErrOutcomeUnknown]. Written data is kept
// until the server has committed it, and sent again if the server loses it. The
// client takes no locks and wants no delegations.
package nfs4
