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
	"github.com/verbena-rdma/verbena/internal/hostport"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// farewell bounds each step of tidying up on a server after the caller has left.
const farewell = 3 * time.Second

// Client is a session with one server. It is safe for concurrent use.
type Client struct {
	config     Config
	rpc        oncrpc.Client
	credential oncrpc.Auth
	owner      string // names this client, and no other, to the server
	root       handle
	readSize   int
	writeSize  int
	buffers    bufferPool

	life      context.Context // ends, with the reason, when the client does
	end       context.CancelCauseFunc
	keeper    sync.WaitGroup
	closeOnce sync.Once

	session    atomic.Pointer[session]
	recovering chan struct{} // held while the session is replaced
	rebind     chan struct{} // the server has lost its way to call back
	heard      atomic.Bool   // the server has answered since the keeper last looked
	opens      atomic.Uint64 // counts them, to give each its own owner
	callbacks  callbackSlot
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
	lease, err := c.start(ctx)
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("begin an NFSv4.1 session with %s: %w", address, err)
	}
	c.keeper.Go(func() { c.keepAlive(lease) })
	return c, nil
}

func newClient(config *Config) (*Client, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	c := &Client{
		config: settings, owner: "verbena " + settings.Credential.Machine + " " + rand.Text(),
		recovering: make(chan struct{}, 1), rebind: make(chan struct{}, 1),
	}
	if c.credential, err = settings.Credential.Auth(); err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancelCause(context.Background())
	c.buffers.arena = frwr.NewArena()
	c.buffers.spare.Store(int64(settings.Depth))
	return c, nil
}

func (c *Client) dial(ctx context.Context, address string) (oncrpc.Client, error) {
	port := uint16(rpcrdma.DefaultPort)
	if c.config.TCP {
		port = defaultTCPPort
	}
	host, port, err := hostport.Split(address, port)
	switch {
	case err != nil:
		return nil, err
	case host == "":
		return nil, fmt.Errorf("the address %q names no host", address)
	}
	address, callbacks := hostport.Join(host, port), oncrpc.HandlerFunc(c.serveCallback)
	if c.config.TCP {
		return oncrpc.DialTCP(ctx, address, &oncrpc.TCPConfig{ReservedPort: c.config.ReservedPort, Callbacks: callbacks, ReconnectTimeout: c.config.Timeout})
	}
	rdma := c.config.RDMA
	rdma.Callbacks, rdma.ReconnectTimeout = callbacks, cmp.Or(rdma.ReconnectTimeout, c.config.Timeout)
	return rpcrdma.Dial(ctx, address, &rdma)
}

// Transport returns the connection, a [*rpcrdma.Client] or an [*oncrpc.TCPClient],
// for its addresses and counters. It still belongs to the client.
func (c *Client) Transport() oncrpc.Client { return c.rpc }

// start begins the session and learns the server's root, limits and lease time.
func (c *Client) start(ctx context.Context) (time.Duration, error) {
	s, err := c.currentSession(ctx)
	if err != nil {
		return 0, err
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
	if refused(err, statusNoEnt) {
		err = fmt.Errorf("the server exports nothing to this host; see its /etc/exports: %w", err)
	}
	if err != nil {
		return 0, err
	}
	c.readSize, c.writeSize = c.blockSize(maxRead, s.fore.maxReply), c.blockSize(maxWrite, s.fore.maxRequest)
	return time.Duration(max(lease, 1)) * time.Second, nil
}

// blockSize fits the data of a call into the limits of the server and session.
func (c *Client) blockSize(server uint64, message uint32) int {
	size := min(cmp.Or(server, MaxBlockSize), uint64(message-messageOverhead), uint64(c.config.BlockSize))
	if size > pageSize {
		size -= size % pageSize // servers are slower with parts of pages
	}
	return int(size)
}

// Close ends the session and the connection, and with them any call still
// running. Close the files first: only that commits what was written to them.
func (c *Client) Close() error {
	err := ErrClosed
	c.closeOnce.Do(func() {
		reachable := c.life.Err() == nil
		c.end(ErrClosed)
		c.keeper.Wait()
		if s := c.session.Load(); s != nil && reachable {
			c.leave(s)
		}
		if err = c.rpc.Close(); !reachable {
			err = nil // the keeper has closed it already
		}
		err = errors.Join(err, c.buffers.arena.Close())
	})
	return err
}

// leave frees the client's state on the server. A failure does not matter, since
// the end of the lease does the same.
func (c *Client) leave(s *session) {
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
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
