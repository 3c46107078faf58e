// Package oncrpc holds what ONC RPC (RFC 5531) is on any transport: calls,
// handlers, messages and XDR (RFC 4506). It also carries them over TCP;
// package rpcrdma carries them over RDMA.
//
// A [Call] names its arguments, its bulk items and its largest reply, and the
// transport picks the form on the wire. Code written against [Client] and
// [Handler] runs unchanged on either transport.
package oncrpc
