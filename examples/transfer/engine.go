package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	lanes  = 4 // queue pairs to each peer
	depth  = 32
	stripe = 256 << 10
)

// engine has one pool, which is registered once. Every peer can read and write all of it.
type engine struct {
	pd   *uverbs.PD
	pool *uverbs.MR
	cm   rdmacm.Config
}

// newEngine makes objects that end with the device. For a GPU's memory, call RegisterDMABuf.
func newEngine(device *uverbs.Device, pool []byte) (e *engine, err error) {
	e = &engine{cm: rdmacm.Config{Device: device}}
	if e.pd, err = device.AllocPD(); err == nil {
		// Relaxed ordering is safe, since each side waits for completions.
		e.pool, err = e.pd.Register(pool, uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RelaxedOrdering)
	}
	return e, err
}

// poolKey is what each side tells the other.
type poolKey struct {
	Addr, Len uint64
	RKey      uint32
}

// peer is the lanes to one other engine. It has one owner.
type peer struct {
	*engine
	theirs poolKey
	cq     *uverbs.CQ
	conns  []*rdmacm.Conn
	qps    []*uverbs.QP
}

func (p *peer) addLane(conn *rdmacm.Conn) (params rdmacm.Params, err error) {
	p.conns = append(p.conns, conn)
	qp, err := conn.CreateQP(p.pd, uverbs.QPConfig{SendCQ: p.cq, SendDepth: depth, RecvDepth: 1, SignalAll: true})
	if err == nil {
		p.qps = append(p.qps, qp)
		params.PrivateData, err = binary.Append(nil, binary.BigEndian, poolKey{p.pool.Addr(), p.pool.Len(), p.pool.RKey()})
	}
	return params, err
}

// connect makes each lane with open, which calls addLane.
func (e *engine) connect(open func(*peer) error) (p *peer, err error) {
	p = &peer{engine: e}
	if p.cq, err = e.pd.Device().CreateCQ(uverbs.CQConfig{Depth: lanes * depth}); err != nil {
		return nil, err
	}
	for lane := range lanes {
		var key poolKey
		if err = open(p); err == nil {
			_, err = binary.Decode(p.conns[lane].Peer().PrivateData, binary.BigEndian, &key)
		}
		if err == nil && lane > 0 && (key != p.theirs || p.conns[lane].RemoteAddr().Addr() != p.conns[0].RemoteAddr().Addr()) {
			err = errors.New("two engines are connecting at once")
		}
		if p.theirs = key; err != nil {
			return nil, errors.Join(err, p.close())
		}
	}
	return p, nil
}

func (e *engine) dial(ctx context.Context, address string) (*peer, error) {
	return e.connect(func(p *peer) error {
		_, err := rdmacm.Dial(ctx, address, &e.cm, p.addLane)
		return err
	})
}

// accept needs a listener that was made with e.cm.
func (e *engine) accept(ctx context.Context, listener *rdmacm.Listener) (*peer, error) {
	return e.connect(func(p *peer) error {
		conn, err := listener.Accept(ctx)
		if err != nil {
			return err
		}
		params, err := p.addLane(conn)
		if err != nil {
			return err
		}
		return conn.Accept(ctx, params)
	})
}

// transfer is an OpRead or an OpWrite between offsets in the two pools.
type transfer struct {
	op                  uverbs.Opcode
	local, remote, size uint64
}

// run cuts transfers into stripes, and returns when all have ended. They run in no order.
// After an error some may still be under way: close the peer before using their memory.
func (p *peer) run(ctx context.Context, batch ...transfer) error {
	var waiting [lanes][]uverbs.SendWR
	stripes := 0
	for _, t := range batch {
		if t.size > min(p.pool.Len(), p.theirs.Len) || t.local > p.pool.Len()-t.size || t.remote > p.theirs.Len-t.size {
			return fmt.Errorf("%d bytes at %d and %d lie outside pools of %d and %d bytes", t.size, t.local, t.remote, p.pool.Len(), p.theirs.Len)
		}
		for at := uint64(0); at < t.size; at, stripes = at+stripe, stripes+1 {
			waiting[stripes%lanes] = append(waiting[stripes%lanes], uverbs.SendWR{
				Op: t.op, SGEs: []uverbs.SGE{p.pool.SGEAt(t.local+at, int(min(stripe, t.size-at)))},
				RemoteAddr: p.theirs.Addr + t.remote + at, RKey: p.theirs.RKey,
			})
		}
	}
	var busy [lanes]int
	var done [lanes * depth]uverbs.Completion
	for stripes > 0 {
		for lane, requests := range waiting {
			requests = requests[:min(len(requests), depth-busy[lane])]
			for i := range requests {
				requests[i].ID = uint64(lane)
			}
			if _, err := p.qps[lane].PostSend(requests); err != nil {
				return err
			}
			waiting[lane], busy[lane] = waiting[lane][len(requests):], busy[lane]+len(requests)
		}
		n, err := p.cq.Wait(ctx, done[:])
		for _, c := range done[:n] {
			err, busy[c.ID] = errors.Join(err, c.Err()), busy[c.ID]-1
		}
		if stripes -= n; err != nil {
			return err
		}
	}
	return nil
}

// close leaves the pool registered. The peer can no longer reach it.
func (p *peer) close() (err error) {
	for _, qp := range p.qps {
		err = errors.Join(err, qp.Close())
	}
	for _, conn := range p.conns {
		err = errors.Join(err, conn.Close())
	}
	return errors.Join(err, p.cq.Close())
}
