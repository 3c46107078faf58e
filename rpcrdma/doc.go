// Package rpcrdma carries ONC RPC over RDMA: RFC 8166, with calls in both
// directions (RFC 8167) and the private data of RFC 8797. It works with the
// NFS client and server of Linux.
//
// [Dial] returns an [oncrpc.Client], and [Listen] serves an [oncrpc.Handler].
// Small messages go inline. Bulk items and long messages move by RDMA Read and
// Write, under keys that open only that call's bytes and that are dead before
// the call returns. Any []byte will do; buffers from an [frwr.Arena] are the
// fastest.
package rpcrdma
