package frwr_test

import (
	"bytes"
	"os"
	"testing"
	"unsafe"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestTransfersAroundAPageTouchOnlyTheirBytes(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		page := os.Getpagesize()
		for _, memory := range [][]byte{r.arena.Alloc(5 * page), make([]byte, 5*page)} {
			boundary := page + int(-uintptr(unsafe.Pointer(&memory[0]))&uintptr(page-1))
			for _, offset := range []int{boundary - 9, boundary - 1, boundary, boundary + 1} {
				for _, length := range []int{1, 2, page - 1, page, page + 1, page + 10} {
					want := bytes.Repeat([]byte{0xc5}, len(memory))
					copy(memory, want)
					data, back := want[offset:][:length], make([]byte, length)
					for i := range data {
						data[i] = byte(i % 191)
					}
					region := r.expose(memory[offset:][:length])
					must.OK(t, r.try(uverbs.OpWrite, region.Key(), region.Addr(), data))
					must.OK(t, r.try(uverbs.OpRead, region.Key(), region.Addr(), back))
					r.revoke(region)
					if !bytes.Equal(memory, want) || !bytes.Equal(back, data) {
						t.Fatalf("%d bytes at %d from a page went wrong", length, offset-boundary)
					}
				}
			}
		}
	})
}

func TestEachWayOfEndingAKeyEndsIt(t *testing.T) {
	for name, end := range map[string]func(*rig, *frwr.Region){
		"revoke":  (*rig).revoke,
		"destroy": func(r *rig, region *frwr.Region) { must.OK(r.t, r.pool.Destroy(region)) },
		"revoke, then destroy before the post": func(r *rig, region *frwr.Region) {
			if revoked, _ := r.pool.Revoke(region); !revoked {
				must.OK(r.t, r.pool.Destroy(region))
			}
			r.publish()
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachStrategy(t, func(t *testing.T, r *rig) {
				region := r.expose(r.arena.Alloc(100))
				key, address := region.Key(), region.Addr()
				end(r, region)
				_, err := r.pool.Revoke(region)
				must.Match(t, err, frwr.ErrNotExposed)
				must.Match(t, r.try(uverbs.OpWrite, key, address, []byte{1}), uverbs.StatusRemoteAccess)
			})
		})
	}
}

func TestThePeerCanEndAWindow(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		r := newRig(t, d, frwr.PoolConfig{Strategy: frwr.Windows})
		for range 3 {
			region := r.expose(r.arena.Alloc(100))
			_, err := r.qp.PostRecv([]uverbs.RecvWR{{}})
			must.OK(t, err)
			must.OK(t, r.try(uverbs.OpSendInvalidate, region.Key(), 0, nil))
			ended, err := r.pool.Complete(r.next(r.side))
			must.OK(t, err)
			if revoked, err := r.pool.Revoke(region); ended != region || !revoked || err != nil || r.pool.Staged() != 0 {
				t.Fatalf("the window was not taken as ended: %v", err)
			}
		}
	})
}

func TestABindThatFindsTheQueueFullKeepsItsWindowsKey(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	r := newRig(t, d, frwr.PoolConfig{})
	buffer := r.arena.Alloc(100)
	for _, withdrawn := range []bool{false, true} {
		kernel.Pause()
		posted := 0
		for n := 1; n == 1; posted += n {
			n, _ = r.pool.Post(barrier)
		}
		region := r.stage(buffer)
		n, err := r.pool.Post(barrier)
		if must.Match(t, err, uverbs.ErrQueueFull); n != 0 || r.pool.Staged() != 1 {
			t.Fatalf("%d sends went out, and %d binds are staged", n, r.pool.Staged())
		}
		if withdrawn {
			r.revoke(region)
			region = r.stage(buffer)
		}
		kernel.Resume()
		for range posted {
			must.OK(t, r.next(r.side).Err())
		}
		r.publish()
		must.OK(t, r.try(uverbs.OpWrite, region.Key(), region.Addr(), []byte{1}))
		r.revoke(region)
	}
}

func TestAWindowIsNeverReusedAfterAFlush(t *testing.T) {
	for _, op := range []connectx.Op{connectx.OpBind, connectx.OpLocalInvalidate} {
		for _, fault := range []connectx.Fault{connectx.Flush, connectx.FlushApplied, connectx.Fail} {
			t.Run(op.String()+"/"+fault.String(), func(t *testing.T) {
				kernel, d := simtest.Use(t, nil)
				r := newRig(t, d, frwr.PoolConfig{})
				buffer := r.arena.Alloc(100)
				kernel.Inject(fault, connectx.Match{Op: op})
				region := r.stage(buffer)
				_, err := r.pool.Post(nil)
				must.OK(t, err)
				if op == connectx.OpLocalInvalidate {
					_, _ = r.pool.Revoke(region)
					_, err = r.pool.Post(nil)
					must.OK(t, err)
				}
				ended, err := r.pool.Complete(r.next(r.side))
				must.Match(t, err, frwr.ErrQueuePairFailed)
				if revoked, _ := r.pool.Revoke(region); revoked || ended != nil {
					t.Fatal("a window whose state is unknown was reported as revoked")
				}
				_, err = r.pool.Expose(nil, frwr.Buffer{Data: buffer, Access: readWrite})
				must.Match(t, err, frwr.ErrQueuePairFailed)
				must.OK(t, r.pool.Close())
				if kernel.Exposed(buffer) || kernel.Usage().MWs != 0 {
					t.Fatal("the window outlived its pool")
				}
			})
		}
	}
}

func TestARepeatedCompletionDoesNotEndTheWindowsNextUse(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	r := newRig(t, d, frwr.PoolConfig{})
	buffer := r.arena.Alloc(100)
	invalidate := func() {
		_, _ = r.pool.Revoke(r.expose(buffer))
		_, err := r.pool.Post(nil)
		must.OK(t, err)
	}
	invalidate()
	first := r.next(r.side)
	if ended, err := r.pool.Complete(first); ended == nil || err != nil {
		t.Fatalf("the invalidation ended nothing: %v", err)
	}
	kernel.Inject(connectx.Hold, connectx.Match{Op: connectx.OpLocalInvalidate})
	invalidate()
	if ended, err := r.pool.Complete(first); ended != nil || err != nil || !kernel.Exposed(buffer) {
		t.Fatalf("a repeated completion ended a window that is still bound: %v", err)
	}
}

// The key's byte wraps twice.
func TestSixHundredBindsOfOneWindowEachEndTheKeyBefore(t *testing.T) {
	t.Run("sim", func(t *testing.T) {
		kernel, d := simtest.Use(t, nil)
		r := newRig(t, d, frwr.PoolConfig{})
		rebind(r, func(previous uint32) {
			if _, live := kernel.Key(previous); live || kernel.Usage().MWs != 1 {
				t.Fatalf("key %#x is still live, or there is a second window", previous)
			}
		})
	})
	// A refusal breaks the connection, so a real device shows only the last.
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rebind(newRig(t, d, frwr.PoolConfig{Strategy: frwr.Windows}), func(uint32) {})
	})
}

func rebind(r *rig, refused func(previous uint32)) {
	buffer := r.arena.Alloc(100)
	region := r.expose(buffer)
	var previous uint32
	for range 600 {
		previous = region.Key()
		r.revoke(region)
		region = r.expose(buffer)
		must.OK(r.t, r.try(uverbs.OpWrite, region.Key(), region.Addr(), []byte{1}))
		refused(previous)
	}
	must.Match(r.t, r.try(uverbs.OpWrite, previous, region.Addr(), []byte{1}), uverbs.StatusRemoteAccess)
}

func TestMisuseGivesErrors(t *testing.T) {
	kernel, d := simtest.Use(t, &sim.Config{Devices: []sim.DeviceConfig{{NoWindows: true}}})
	r := newRig(t, d, frwr.PoolConfig{})
	if r.pool.Strategy() != frwr.PerCall {
		t.Fatalf("a device with no windows got %v", r.pool.Strategy())
	}
	_, err := frwr.NewPool(r.domain, r.qp, &frwr.PoolConfig{Strategy: frwr.Windows})
	must.Match(t, err, frwr.ErrNoWindows)
	if _, err := frwr.NewPool(r.peer.domain, r.qp, nil); err == nil {
		t.Fatal("a pool took a queue pair of another domain")
	}
	good := frwr.Buffer{Data: make([]byte, 8), Access: uverbs.RemoteRead}
	for _, bad := range []frwr.Buffer{{Access: readWrite}, {Data: good.Data}, {Data: good.Data, Access: uverbs.RemoteAtomic}} {
		if regions, err := r.pool.Expose(nil, good, bad); err == nil || len(regions) != 0 || kernel.Exposed(good.Data) {
			t.Fatalf("%+v was exposed, or the buffer beside it", bad)
		}
	}
	must.Match(t, r.pool.Destroy(nil), frwr.ErrNotExposed)
	region := r.expose(good.Data)
	must.OK(t, r.pool.Close())
	must.Match(t, r.pool.Destroy(region), frwr.ErrNotExposed)
	_, err = r.pool.Expose(nil, good)
	must.Match(t, err, uverbs.ErrClosed)
}
