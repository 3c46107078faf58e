package rpcrdma

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/balance"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/uverbs"
)

// DefaultPort is the port of NFS over RDMA, and that of an address with none.
const DefaultPort = 20049

// NoReconnect is the [ClientConfig.ReconnectTimeout] that ends the client with its
// connection.
const NoReconnect = oncrpc.NoReconnect

// ClientConfig holds the settings of a [Client]. A nil one, like each zero
// field, means the default.
type ClientConfig struct {
	// CM sets the source address, the traffic class and the retry timing.
	CM rdmacm.Config
	// Domain keeps buffers registered from one connection to the next, and picks the
	// device. Close it after the client. With the per-call strategy, whose keys work
	// throughout a domain, each connection still gets its own, as all do by default.
	Domain *frwr.Domain
	// Connections is how many the client keeps, from 1 to 16, as Linux's nconnect does.
	// Each call takes the one with the fewest in flight. The default is 1.
	Connections int
	// Polling is how a caller waits for its reply.
	Polling uverbs.Polling
	// Strategy is how buffers are opened to the server.
	Strategy frwr.Strategy
	// Credits is the most calls in flight on a connection, if the server grants as many.
	// Further calls wait their turn. The default is 128, and the most 1024.
	Credits int
	// InlineSize is the largest message that one Send carries, if the server
	// takes as much: a multiple of 1 KiB up to 64 KiB. The default is 4 KiB.
	InlineSize int
	// ConnectTimeout bounds each attempt to connect. The default is 10 s.
	ConnectTimeout time.Duration
	// ReconnectTimeout is how long the client tries to get a lost connection back
	// before it fails the calls that wait. Later calls try again. The default
	// is a minute.
	ReconnectTimeout time.Duration
	// CancelGrace is how long a cancelled call whose own buffers are open to
	// the server waits for a silent server, or for one that is not Verbena. Closing
	// those buffers by force can break the connection. The default is 250 ms.
	CancelGrace time.Duration
	// Callbacks answers calls from the server. With none, they are dropped.
	Callbacks oncrpc.Handler
	// Trace is given every [Event].
	Trace func(Event)
}

// ServerConfig holds the settings and limits of a [Server]. A nil one, like
// each zero field, means the default.
type ServerConfig struct {
	// CM sets the traffic class and the retry timing.
	CM rdmacm.Config
	// Domain keeps buffers registered while no client is connected, and picks the device.
	// Its settings take the place of MaxPinned for bulk data. Every client can use any key
	// that the program makes in it for a peer. Close it after the server.
	Domain *frwr.Domain
	// Polling is how each connection waits for calls.
	Polling uverbs.Polling
	// Credits is the most calls in flight that one connection is granted. The
	// default is 128, and the most 1024.
	Credits int
	// InlineSize is the largest message that one Send carries, if the client
	// takes as much: a multiple of 1 KiB up to 64 KiB. The default is 4 KiB.
	InlineSize int
	// MaxConnections is the most connections. Further ones are refused at once.
	// The default is 1024.
	MaxConnections int
	// MaxMessage is the largest call or reply, bulk items included. A larger
	// one is answered with ERR_CHUNK. The default is 64 MiB, and the most 1 GiB.
	MaxMessage int
	// MaxBuffered bounds the bulk arguments of the calls that are being served, and
	// what their handlers take from [oncrpc.Reply.Buffer]. One connection gets an
	// eighth of it, or one call. Further ones wait their turn. The default is 512 MiB.
	MaxBuffered int64
	// MaxHandlers bounds the handlers that run, also after their callers or their
	// connections have gone. One connection gets an eighth of it, or Credits if that is
	// more. Further calls wait their turn. The default is 65,536.
	MaxHandlers int
	// MaxPinned bounds the memory that is pinned for bulk data on each device.
	// A sixteenth as much again goes to grants above 16 credits. Beyond either,
	// the server only gets slower. The default is 256 MiB.
	MaxPinned int64
	// StallTimeout is how long a peer may take to finish connecting, to make its
	// first call, or to take data that was sent to it. The default is 30 s.
	StallTimeout time.Duration
	// IdleTimeout is how long a connection may go without a call. The default
	// is 6 minutes, which outlasts the Linux client's own.
	IdleTimeout time.Duration
	// Trace is given every [Event].
	Trace func(Event)
}

const (
	defaultCredits    = 128
	maxCredits        = 1024
	defaultInlineSize = 4 << 10
	maxInlineSize     = 64 << 10
	maxMessage        = requester.MaxMessage
	// connectionShare is the part of a server's limit that one connection may use.
	connectionShare = 8
)

func checkLink(credits, inlineSize int) error {
	if credits < 1 || credits > maxCredits {
		return fmt.Errorf("rpcrdma: Credits is %d, and must be from 1 to %d", credits, maxCredits)
	}
	if inlineSize < wire.InlineUnit || inlineSize > maxInlineSize || inlineSize%wire.InlineUnit != 0 {
		return fmt.Errorf("rpcrdma: InlineSize is %d, and must be a multiple of %d up to %d", inlineSize, wire.InlineUnit, maxInlineSize)
	}
	return nil
}

func useDeviceOf(domain *frwr.Domain, cm *rdmacm.Config) error {
	if domain == nil {
		return nil
	}
	if cm.Device != nil && cm.Device != domain.PD().Device() {
		return errors.New("rpcrdma: Domain was not made on CM.Device; leave that out")
	}
	cm.Device = domain.PD().Device()
	return nil
}

func (config *ClientConfig) withDefaults() (ClientConfig, error) {
	c := *cmp.Or(config, &ClientConfig{})
	c.Credits = cmp.Or(c.Credits, defaultCredits)
	c.InlineSize = cmp.Or(c.InlineSize, defaultInlineSize)
	c.ConnectTimeout = cmp.Or(c.ConnectTimeout, 10*time.Second)
	c.ReconnectTimeout = cmp.Or(c.ReconnectTimeout, redial.DefaultTimeout)
	c.Connections = cmp.Or(c.Connections, 1)
	if err := balance.Check(c.Connections); err != nil {
		return c, fmt.Errorf("rpcrdma: %w", err)
	}
	c.CancelGrace = cmp.Or(c.CancelGrace, 250*time.Millisecond)
	if c.ConnectTimeout < 0 || c.CancelGrace < 0 {
		return c, fmt.Errorf("rpcrdma: ConnectTimeout (%v) and CancelGrace (%v) cannot be negative", c.ConnectTimeout, c.CancelGrace)
	}
	return c, errors.Join(checkLink(c.Credits, c.InlineSize), useDeviceOf(c.Domain, &c.CM))
}

func (config *ServerConfig) withDefaults() (ServerConfig, error) {
	c := *cmp.Or(config, &ServerConfig{})
	c.Credits = cmp.Or(c.Credits, defaultCredits)
	c.InlineSize = cmp.Or(c.InlineSize, defaultInlineSize)
	c.MaxConnections = cmp.Or(c.MaxConnections, 1024)
	c.MaxMessage = cmp.Or(c.MaxMessage, 64<<20)
	c.MaxBuffered = cmp.Or(c.MaxBuffered, 512<<20)
	c.MaxHandlers = cmp.Or(c.MaxHandlers, 1<<16)
	c.MaxPinned = cmp.Or(c.MaxPinned, 256<<20)
	c.StallTimeout = cmp.Or(c.StallTimeout, 30*time.Second)
	c.IdleTimeout = cmp.Or(c.IdleTimeout, 6*time.Minute)
	if min(int64(c.MaxConnections), int64(c.MaxHandlers), c.MaxBuffered, c.MaxPinned, int64(c.StallTimeout), int64(c.IdleTimeout)) < 0 {
		return c, fmt.Errorf("rpcrdma: MaxConnections (%d), MaxHandlers (%d), MaxBuffered (%d), MaxPinned (%d), StallTimeout (%v) and IdleTimeout (%v) cannot be negative",
			c.MaxConnections, c.MaxHandlers, c.MaxBuffered, c.MaxPinned, c.StallTimeout, c.IdleTimeout)
	}
	if c.MaxMessage < c.InlineSize || c.MaxMessage > maxMessage {
		return c, fmt.Errorf("rpcrdma: MaxMessage is %d, and must be from InlineSize (%d) to %d", c.MaxMessage, c.InlineSize, maxMessage)
	}
	return c, errors.Join(checkLink(c.Credits, c.InlineSize), useDeviceOf(c.Domain, &c.CM))
}
