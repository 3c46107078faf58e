package frwr_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// mlx5 gives a closed region's key to the next at once, and a destroyed
// window's index to the next, whose low byte then comes round.
func TestADestroyedKeyReachesNoLaterBuffer(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		buffer := r.arena.Alloc(100)
		region := r.expose(buffer)
		key, address := region.Key(), region.Addr()
		must.OK(t, r.pool.Destroy(region))
		region = r.expose(buffer)
		for turn := 0; turn < 256 && uint8(region.Key()) != uint8(key) && r.pool.Strategy() == frwr.Windows; turn++ {
			r.revoke(region)
			region = r.expose(buffer)
		}
		clear(buffer)
		must.Match(t, r.try(uverbs.OpWrite, key, address, []byte{1}), uverbs.StatusRemoteAccess)
		if buffer[0] != 0 {
			t.Fatal("the stale key wrote into the next use of its buffer")
		}
	})
}

func TestAPoolRemembersOnlySoManyDestroyedWindows(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	r := newRig(t, d, frwr.PoolConfig{Strategy: frwr.Windows})
	buffer := r.arena.Alloc(100)
	for range 4096 + 1 {
		must.OK(t, r.pool.Destroy(r.expose(buffer)))
	}
	_, err := r.pool.Expose(nil, frwr.Buffer{Data: buffer, Access: readWrite})
	must.Match(t, err, frwr.ErrQueuePairFailed)
	if must.OK(t, r.pool.Close()); kernel.Usage().MWs != 0 {
		t.Errorf("these are left: %v", kernel.Usage())
	}
}
