package oncrpc

import (
	"bytes"
	"cmp"
	"container/list"
	"context"
	"errors"
	"hash/maphash"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/transport/lifetime"
)

const (
	defaultCacheBytes = 32 << 20
	defaultCacheAge   = 5 * time.Minute
	// entryOverhead is about what an entry and its key take beyond the reply.
	entryOverhead = 448
	// handlerOverhead is about what a running call takes beyond its arguments.
	handlerOverhead = 16 << 10
)

// CacheConfig holds the settings of [CacheReplies]. Nil or a zero field means
// the default.
type CacheConfig struct {
	// Keep picks the calls whose replies are kept: by default, all. Leave out
	// those that can safely run twice, above all large reads, which would be
	// copied and would push the others out.
	Keep func(*Request) bool
	// MaxBytes bounds the memory: 32 MiB, or about 70,000 small replies. Beyond it,
	// the connection that has the most loses its oldest.
	MaxBytes int
	// MaxAge is how long a reply is kept: five minutes.
	MaxAge time.Duration
}

// CacheReplies wraps handler in a duplicate-request cache. A call that a client
// sends again, after it lost the reply with its connection, gets the first
// outcome and does not run again. If the first is still running, it waits.
// Errors are outcomes too; only [ErrNotRun] is not kept.
//
// So that the outcome is the call's own, its context outlives its connection and
// its caller. It
// ends when the server closes, or when no duplicate has waited for MaxAge. Such
// calls may hold MaxBytes of arguments, with 16 KiB more for each; further ones
// end with their connection.
//
// Calls are the same if their IP address, XID, procedure, credential and
// arguments are. The source port is ignored, since it changes on reconnecting.
// The duplicate of a call whose reply exceeded MaxBytes gets [ErrSystem].
func CacheReplies(handler Handler, config *CacheConfig) Handler {
	c := &replyCache{handler: handler, config: *cmp.Or(config, &CacheConfig{}), seed: maphash.MakeSeed(), entries: map[cacheKey]*cacheEntry{}}
	c.config.MaxBytes = cmp.Or(max(c.config.MaxBytes, 0), defaultCacheBytes)
	c.config.MaxAge = cmp.Or(max(c.config.MaxAge, 0), defaultCacheAge)
	c.ended.shares = map[netip.AddrPort]*share{}
	return c
}

type replyCache struct {
	handler Handler
	config  CacheConfig
	seed    maphash.Seed

	// orphaned is the memory of the running calls that have lost their connection.
	orphaned atomic.Int64

	mu      sync.Mutex
	entries map[cacheKey]*cacheEntry
	ended   replyStore // the transport bounds the running ones
}

type cacheKey struct {
	from                             netip.Addr
	xid, program, version, procedure uint32
	flavor                           Flavor
	credential, args                 uint64 // hashes
}

// cacheEntry is an outcome with no framing: the transport builds that from the
// duplicate's own chunks. The outcome does not change once done is closed.
type cacheEntry struct {
	key      cacheKey
	done     chan struct{}
	waiting  atomic.Int32 // duplicates
	wanted   atomic.Bool  // one has waited since outlive last looked
	expires  time.Time
	share    *share
	place    *list.Element
	results  Encoder
	verifier Auth
	err      error
}

func (c *replyCache) ServeRPC(ctx context.Context, request *Request, reply *Reply) error {
	if c.config.Keep != nil && !c.config.Keep(request) {
		return c.handler.ServeRPC(ctx, request, reply)
	}
	var peer netip.AddrPort
	if request.Peer != nil {
		peer = request.Peer.RemoteAddr()
	}
	key := c.key(peer.Addr().Unmap(), request)
	entry, first := c.find(key)
	for ; !first; entry, first = c.find(key) {
		if err := entry.replay(ctx, reply); !errors.Is(err, ErrNotRun) {
			return err
		}
	}
	entry.err = ErrSystem // stands if the handler panics
	defer c.finish(peer, entry)
	err := outcome(request, c.run(ctx, entry, request, reply))
	switch {
	case err != nil:
		entry.err = err
	case entryOverhead+reply.Len()+len(reply.Verifier.Body) <= c.config.MaxBytes:
		entry.keep(reply)
	}
	return err
}

// run calls the handler with a context that the loss of the connection does not end.
func (c *replyCache) run(ctx context.Context, entry *cacheEntry, request *Request, reply *Reply) error {
	running, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancel(nil)
	size := int64(len(request.Args.Rest()) + handlerOverhead)
	defer context.AfterFunc(ctx, func() {
		c.outlive(lifetime.From(ctx), entry, size)
		cancel(context.Cause(ctx))
	})()
	if deadline, ok := ctx.Deadline(); ok {
		limited, stop := context.WithDeadline(running, deadline)
		defer stop()
		return c.handler.ServeRPC(limited, request, reply)
	}
	return c.handler.ServeRPC(running, request, reply)
}

// outlive returns when a call whose context has ended should stop.
func (c *replyCache) outlive(life lifetime.Of, entry *cacheEntry, size int64) {
	if life.Call.Err() == nil {
		return // a handler around the cache has ended it
	}
	defer c.orphaned.Add(-size)
	if total := c.orphaned.Add(size); total > size && total > int64(c.config.MaxBytes) {
		return
	}
	for {
		select {
		case <-entry.done:
			return
		case <-life.Server.Done():
			return
		case <-time.After(c.config.MaxAge):
			if entry.waiting.Load() == 0 && !entry.wanted.Swap(false) {
				return
			}
		}
	}
}

func (c *replyCache) key(from netip.Addr, request *Request) cacheKey {
	return cacheKey{
		from: from, xid: request.XID, program: request.Program, version: request.Version, procedure: request.Procedure,
		flavor: request.Credential.Flavor, credential: c.hash(identity(&request.Credential)),
		args: c.hash(request.Args.Rest()),
	}
}

// hash takes all of p in one pass. maphash.Bytes goes 128 bytes at a time, which
// makes the hash of a WRITE cost several times its copy.
func (c *replyCache) hash(p []byte) uint64 {
	return maphash.Comparable(c.seed, unsafe.String(unsafe.SliceData(p), len(p)))
}

// identity leaves out the stamp of AUTH_SYS, which a client may renew when it
// sends a call again.
func identity(credential *Auth) []byte {
	if credential.Flavor == FlavorSys && len(credential.Body) >= unit {
		return credential.Body[unit:]
	}
	return credential.Body
}

func (c *replyCache) find(key cacheKey) (entry *cacheEntry, first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.evict()
	entry = c.entries[key]
	if entry != nil {
		return entry, false
	}
	entry = &cacheEntry{key: key, done: make(chan struct{})}
	c.entries[key] = entry
	return entry, true
}

func (c *replyCache) finish(peer netip.AddrPort, entry *cacheEntry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(entry.done)
	if errors.Is(entry.err, ErrNotRun) {
		delete(c.entries, entry.key)
		return
	}
	entry.expires = time.Now().Add(c.config.MaxAge)
	c.ended.add(peer, entry)
	c.evict()
}

func (c *replyCache) evict() {
	for now, e := time.Now(), c.ended.oldest(); e != nil && now.After(e.expires); e = c.ended.oldest() {
		delete(c.entries, c.ended.removeOldest(e.share).key)
	}
	for c.ended.size > c.config.MaxBytes {
		delete(c.entries, c.ended.removeOldest(c.ended.largest()).key)
	}
}

func (e *cacheEntry) size() int { return entryOverhead + e.results.Len() + len(e.verifier.Body) }

func (e *cacheEntry) keep(reply *Reply) {
	e.results = Encoder{buf: bytes.Clone(reply.buf), itemSize: reply.itemSize}
	for _, item := range reply.items {
		e.results.items = append(e.results.items, Item{Offset: item.Offset, Data: bytes.Clone(item.Data)})
	}
	e.verifier, e.err = Auth{Flavor: reply.Verifier.Flavor, Body: bytes.Clone(reply.Verifier.Body)}, nil
}

func (e *cacheEntry) replay(ctx context.Context, reply *Reply) error {
	e.waiting.Add(1)
	defer e.waiting.Add(-1)
	select {
	case <-e.done:
	case <-ctx.Done():
		e.wanted.Store(true)
		return ctx.Err()
	}
	reply.buf, reply.items = append(reply.buf[:0], e.results.buf...), append(reply.items[:0], e.results.items...)
	reply.itemSize, reply.Verifier = e.results.itemSize, e.verifier
	return e.err
}
