package nfs4

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// cleanupTimeout bounds each step of tidying up on a server after the caller has left.
const cleanupTimeout = 3 * time.Second

// Client is a session with one server. It is safe for concurrent use.
type Client struct {
	config        Config
	rpc           oncrpc.Client
	credential    oncrpc.Auth
	groupsLeftOut int
	root          handle
	readSize      int
	writeSize     int
	lease         atomic.Int64 // a time.Duration
	buffers       bufferPool
	written       writtenFiles
	changes       atomic.Uint64 // counts the calls that may have changed a file, once they have ended

	life       context.Context // ends, with the reason, when the client does
	end        context.CancelCauseFunc
	ending     sync.Mutex // orders end and the start of goroutines
	goroutines sync.WaitGroup
	closeOnce  sync.Once

	session      atomic.Pointer[session]
	recovering   chan struct{} // held while the session is replaced
	registration registration  // belongs to the holder of recovering
	opens        atomic.Uint64 // counts them, to give each its own owner
	callbacks    callbackSlot

	// For keepAlive, since it last looked: the server has answered a call, has renewed
	// the lease, and has lost its way to call back.
	heard, renewed atomic.Bool
	noCallbacks    chan struct{}
}

// Dial connects to the server at HOST[:PORT] and begins a session. The port is
// 20049 for RDMA and 2049 for TCP unless given. ctx bounds only the start.
func Dial(ctx context.Context, address string, config *Config) (*Client, error) {
	c, err := newClient(config)
	if err != nil {
		return nil, err
	}
	if c.rpc, err = c.dial(ctx, address); err != nil {
		return nil, errors.Join(err, c.buffers.arena.Close())
	}
	if err := c.start(ctx); err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("begin an NFSv4.1 session with %s: %w", address, err)
	}
	c.spawn(c.keepAlive)
	return c, nil
}

func newClient(config *Config) (*Client, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	c := &Client{config: settings, recovering: make(chan struct{}, 1), noCallbacks: make(chan struct{}, 1)}
	credential := settings.Credential
	if credential == nil {
		credential, c.groupsLeftOut = ownCredential()
	}
	if c.credential, err = credential.Auth(); err != nil {
		return nil, err
	}
	c.registration.owner = "verbena " + credential.Machine + " " + rand.Text()
	c.life, c.end = context.WithCancelCause(context.Background())
	c.written.logs = map[handle]*writeLog{}
	c.buffers.arena = frwr.NewArena()
	c.buffers.spare.give(settings.Depth)
	c.buffers.uncommitted.give(settings.MaxUncommitted)
	return c, nil
}

// spawn runs f in a goroutine that Close waits for, unless the client has ended.
func (c *Client) spawn(f func()) {
	c.ending.Lock()
	defer c.ending.Unlock()
	if c.life.Err() == nil {
		c.goroutines.Go(f)
	}
}

// stop ends the client's life, and every wait for a slot.
func (c *Client) stop(cause error) {
	c.ending.Lock()
	defer c.ending.Unlock()
	c.end(cause)
	if s := c.session.Load(); s != nil {
		s.slots.close()
	}
}

// start begins the session and learns the server's root, limits and lease time.
func (c *Client) start(ctx context.Context) error {
	s, err := c.currentSession(ctx)
	if err != nil {
		return err
	}
	const wanted = attrLeaseTime | attrMaxRead | attrMaxWrite
	var lease, maxRead, maxWrite uint64
	err = c.do(ctx, repeatable, func(q *compound) {
		q.op(opPutRootFH)
		q.op(opGetFH)
		q.getAttr(wanted)
	}, func(q *compound) {
		q.result(opPutRootFH)
		if c.root = q.getFHResult(); !q.result(opGetAttr) {
			return
		}
		mask, d := q.values(wanted)
		if mask&attrLeaseTime != 0 {
			lease = uint64(d.Uint32())
		}
		if mask&attrMaxRead != 0 {
			maxRead = d.Uint64()
		}
		if mask&attrMaxWrite != 0 {
			maxWrite = d.Uint64()
		}
		q.endValues(&d)
	})
	if refused(err, StatusNoEnt) {
		err = fmt.Errorf("the server exports nothing to this host; see its /etc/exports: %w", err)
	}
	if err != nil {
		return err
	}
	c.readSize, c.writeSize = c.blockSize(maxRead, s.fore.maxReply), c.blockSize(maxWrite, s.fore.maxRequest)
	c.lease.Store(int64(max(lease, 1)) * int64(time.Second))
	return nil
}

// blockSize fits the data of a call into the limits of the server and session.
func (c *Client) blockSize(server uint64, message uint32) int {
	size := min(cmp.Or(server, MaxBlockSize), uint64(message-messageOverhead), uint64(c.config.BlockSize))
	if size > pageSize {
		size -= size % pageSize // servers are slower with parts of pages
	}
	return int(size)
}

// Close ends the session and the connection, and with them any call still running.
// Close the files first. For those that are still open, Close takes a few seconds to
// commit what was written, and reports it if that fails.
func (c *Client) Close() error {
	err := ErrClosed
	c.closeOnce.Do(func() {
		reachable := c.life.Err() == nil
		err = c.finishChanges()
		c.stop(ErrClosed)
		c.goroutines.Wait()
		if s := c.session.Load(); s != nil && reachable {
			c.leave(s)
		}
		if closeErr := c.rpc.Close(); reachable { // or keepAlive has closed it already
			err = errors.Join(err, closeErr)
		}
		err = errors.Join(err, c.buffers.arena.Close())
	})
	return err
}

// finishChanges commits the open files, and lets the changes in doubt end. Those have
// been reported, but should not land on the work of the next client.
func (c *Client) finishChanges() (err error) {
	ctx, cancel := context.WithTimeout(c.life, cleanupTimeout)
	defer cancel()
	if err = c.written.each(func(l *writeLog) error { return l.commitForClose(ctx) }); err != nil {
		err = fmt.Errorf("a file was left open, and what was written to it is not committed: %w", err)
	}
	for s := c.session.Load(); s != nil && !s.slots.isClosed() && ctx.Err() == nil; {
		d := s.slots.findDoubt((*footprint).changesAnything)
		if d == nil {
			break
		}
		s.slots.awaitDoubt(ctx, d)
	}
	return err
}

// leave frees the client's state on the server. A failure does not matter, since
// the end of the lease does the same.
func (c *Client) leave(s *session) {
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	q := newCompound()
	defer q.free()
	q.begin(c.credential)
	q.op(opDestroySession).FixedOpaque(s.id[:])
	if c.rpc.Call(ctx, &q.Call) == nil {
		q.begin(c.credential)
		q.op(opDestroyClientID).Uint64(s.clientID)
		_ = c.rpc.Call(ctx, &q.Call)
	}
}
