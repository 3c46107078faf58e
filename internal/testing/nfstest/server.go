// Package nfstest is a scripted NFSv4.1 server in memory, for the tests of nfs4 and
// nfscp. It stages what a real server cannot be made to do on cue, and shares no
// code with the client.
package nfstest

import (
	"bytes"
	"context"
	"net"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// Operations, as RFC 5662 numbers them.
const (
	Null            = 0 // the procedure, which only Before sees
	CheckAccess     = 3
	Close           = 4
	Commit          = 5
	Create          = 6
	DelegReturn     = 8
	GetAttr         = 9
	GetFH           = 10
	HardLink        = 11
	Lookup          = 15
	Open            = 18
	PutFH           = 22
	PutRootFH       = 24
	Read            = 25
	ReadDir         = 26
	ReadLink        = 27
	Remove          = 28
	Rename          = 29
	RestoreFH       = 31
	SaveFH          = 32
	SetAttr         = 34
	Verify          = 37
	Write           = 38
	BindConn        = 41
	ExchangeID      = 42
	CreateSession   = 43
	DestroySession  = 44
	Sequence        = 53
	DestroyClientID = 57
	ReclaimComplete = 58
)

// Statuses, as RFC 5662 numbers them.
const (
	Perm          = 1
	NoEnt         = 2
	IO            = 5
	Access        = 13
	Exist         = 17
	NotDir        = 20
	IsDir         = 21
	NoSpace       = 28
	NotEmpty      = 66
	BadHandle     = 10001
	NotSupp       = 10004
	Delay         = 10008
	Grace         = 10013
	Moved         = 10019
	StaleClientID = 10022
	BadStateID    = 10025
	NotSame       = 10027
	Symlink       = 10029
	BadSession    = 10052
	BadSlot       = 10053
	Misordered    = 10063
	UncachedRetry = 10068
	TooManyOps    = 10070
	FalseRetry    = 10076
	WrongType     = 10083
)

// Server is an [oncrpc.Handler]. Set its fields before it serves. Its methods are
// safe for concurrent use, also from its hooks.
type Server struct {
	// Root is the exported directory.
	Root *Node
	// Slots, MaxOps and Lease, in seconds, are what a session gets.
	Slots, MaxOps, Lease uint32
	// MaxIO, if set, cuts each READ and WRITE short.
	MaxIO int
	// Delegate grants a delegation with each OPEN, wanted or not.
	Delegate bool
	// BusyStatus answers the copy of a call that is still running: Delay or Misordered.
	BusyStatus uint32
	// MayGiveTo lists the owners and groups that a file may be given to.
	MayGiveTo []string
	// Before, if set, runs before the nth operation of its kind, counted from 1. A
	// status other than zero takes the operation's place.
	Before func(op uint32, n int) (status uint32)
	// After, if set, runs when a COMPOUND has run and its reply is about to leave,
	// with the last operation that ran and its number.
	After func(op uint32, n int)

	mu       sync.Mutex
	nodes    []*Node // by handle
	boot     uint64
	verifier uint64
	// The slots that clients should use, and may; zero means all.
	target, enforced uint32
	clients          map[string]*client
	sessions         map[[16]byte]*session
	states           map[[16]byte]bool
	serial           uint64
	counts           map[uint32]int
	calls            int
	conns            []net.Conn
	caller           oncrpc.SysCredential
	back             *session // the latest
}

// New returns a server that exports a directory with these entries.
func New(entries ...Entry) *Server {
	s := &Server{Root: Dir(entries...), Slots: 16, MaxOps: 16, Lease: 90, BusyStatus: Delay, counts: map[uint32]int{}}
	s.Restart()
	return s
}

// Listen serves over TCP on the loopback interface until the test ends, and
// returns the address.
func (s *Server) Listen(t testing.TB) string {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := &oncrpc.TCPServer{Handler: s}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(trackingListener{listener, s}) })
	t.Cleanup(func() {
		_ = server.Close()
		serving.Wait()
	})
	return listener.Addr().String()
}

type trackingListener struct {
	net.Listener
	server *Server
}

func (l trackingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.server.Locked(func() { l.server.conns = append(l.server.conns, conn) })
	}
	return conn, err
}

// Locked runs f while no operation does, so that it may look at the files.
func (s *Server) Locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// Drop closes the TCP connections.
func (s *Server) Drop() {
	s.Locked(func() {
		for _, conn := range s.conns {
			_ = conn.Close()
		}
		s.conns = nil
		if s.back != nil {
			s.back.peer = nil
		}
	})
}

// Restart forgets every client and all data that was not committed, ends the calls
// that are running, and closes the TCP connections.
func (s *Server) Restart() {
	s.Locked(func() {
		s.boot++
		s.forgetClients()
		s.changeVerifier()
		for _, node := range s.nodes {
			node.Data = bytes.Clone(node.committed)
		}
	})
	s.Drop()
}

// ChangeVerifier does what a failed write-back does: data that is not committed can
// still be read, and no COMMIT will save it.
func (s *Server) ChangeVerifier() { s.Locked(s.changeVerifier) }

func (s *Server) changeVerifier() {
	s.verifier++
	for _, node := range s.nodes {
		node.dirty = nil
	}
}

// WantSlots asks clients to use no more than n of their slots. With enforce, a new
// call in a higher one is refused.
func (s *Server) WantSlots(n uint32, enforce bool) {
	s.Locked(func() {
		if s.target, s.enforced = n, 0; enforce {
			s.enforced = n
		}
	})
}

// Count returns how often an operation has been asked for.
func (s *Server) Count(op uint32) (n int) {
	s.Locked(func() { n = s.counts[op] })
	return n
}

// Calls returns how many COMPOUNDs have come.
func (s *Server) Calls() (n int) {
	s.Locked(func() { n = s.calls })
	return n
}

// Held returns how many clients, sessions, open files and delegations there are.
func (s *Server) Held() (n int) {
	s.Locked(func() { n = len(s.clients) + len(s.sessions) + len(s.states) })
	return n
}

// Caller returns the credential of the latest call.
func (s *Server) Caller() (caller oncrpc.SysCredential) {
	s.Locked(func() { caller = s.caller })
	return caller
}

// BackChannel returns the latest session's ID, and its connection for callbacks or
// nil.
func (s *Server) BackChannel() (id [16]byte, peer oncrpc.Peer) {
	s.Locked(func() { id, peer = s.back.id, s.back.peer })
	return id, peer
}

// ServeRPC answers a COMPOUND.
func (s *Server) ServeRPC(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	caller, err := request.Credential.Sys()
	if err != nil {
		return err
	}
	if request.Procedure == 0 {
		if s.Before != nil {
			s.Before(Null, 1)
		}
		return nil
	}
	c := &compound{Server: s, args: &request.Args, peer: request.Peer}
	s.Locked(func() { s.calls, s.caller, c.startedIn = s.calls+1, caller, s.boot })
	c.args.Opaque()
	c.args.Uint32()
	c.ops = c.args.Uint32()
	out := c.run()
	if c.slot != nil {
		s.Locked(func() { c.slot.finish(out) })
	}
	if s.After != nil && c.replay == nil {
		s.After(c.lastOp, c.lastN)
	}
	out.writeTo(reply)
	return nil
}
