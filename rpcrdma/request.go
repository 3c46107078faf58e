package rpcrdma

import (
	"cmp"
	"slices"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// request is the transport's side of a call. It may outlive the call: one that
// was cancelled keeps its credit and its scratch buffers until the reply.
type request struct {
	call   *oncrpc.Call // nil once handed back
	waiter *waiter
	xid    uint32
	sends  int

	conn      *conn // nil while queued
	answered  bool  // its keys are being revoked
	cancelled error // it waits to get its buffers back
	sameHash  *request

	chunked bool
	chunks  *chunks // kept for reuse
}

// requestTable finds a connection's requests by XID. XIDs are consecutive, so
// its chains are short.
type requestTable struct {
	buckets []*request
	count   int
}

func (t *requestTable) bucket(xid uint32) **request { return &t.buckets[int(xid)&(len(t.buckets)-1)] }

func (t *requestTable) add(r *request) {
	bucket := t.bucket(r.xid)
	r.sameHash, *bucket = *bucket, r
	t.count++
}

func (t *requestTable) find(xid uint32) *request {
	r := *t.bucket(xid)
	for r != nil && r.xid != xid {
		r = r.sameHash
	}
	return r
}

func (t *requestTable) remove(r *request) {
	link := t.bucket(r.xid)
	for *link != r {
		link = &(*link).sameHash
	}
	*link = r.sameHash
	t.count--
}

// all returns the requests, oldest first.
func (t *requestTable) all() (all []*request) {
	for _, r := range t.buckets {
		for ; r != nil; r = r.sameHash {
			all = append(all, r)
		}
	}
	slices.SortFunc(all, func(a, b *request) int { return cmp.Compare(int32(a.xid-b.xid), 0) })
	return all
}
