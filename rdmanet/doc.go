// Package rdmanet is [net.Conn] and [net.Listener] over RDMA, for HTTP, gRPC and whatever
// else runs on TCP.
//
// It speaks the stream protocol of rdma-core's rsockets, so the peer may be a C program.
// Data is copied once on each side, as with TCP, but on a card no system call is made.
package rdmanet
