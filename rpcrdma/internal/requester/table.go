package requester

import (
	"cmp"
	"slices"
)

// requestTable finds a connection's requests by XID. XIDs are consecutive, so
// its chains are short.
type requestTable struct {
	buckets []*request
}

func (t *requestTable) bucket(xid uint32) **request { return &t.buckets[int(xid)&(len(t.buckets)-1)] }

func (t *requestTable) add(r *request) {
	bucket := t.bucket(r.xid)
	r.sameHash, *bucket = *bucket, r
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
}

// all returns the requests, in the order that they were sent.
func (t *requestTable) all() (all []*request) {
	for _, r := range t.buckets {
		for ; r != nil; r = r.sameHash {
			all = append(all, r)
		}
	}
	slices.SortFunc(all, func(a, b *request) int { return cmp.Compare(int32(a.ordinal-b.ordinal), 0) })
	return all
}
