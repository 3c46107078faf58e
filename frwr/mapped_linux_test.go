package frwr_test

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/uverbs"
)

var mappedText = bytes.Repeat([]byte("0123456789"), 1000)

func (r *rig) exposeFor(buffer []byte, access uverbs.Access) (*frwr.Region, error) {
	regions, err := r.pool.Expose(nil, frwr.Buffer{Data: buffer, Access: access})
	if err != nil {
		return nil, err
	}
	r.publish()
	return regions[0], nil
}

func TestAPeerReadsAReadOnlyMapping(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		mapped, _ := stage.MapFile(t, t.TempDir(), mappedText, unix.PROT_READ)
		canOnlyBeRead(t, r, mapped)
	})
}

func TestAPeerWritesIntoTheMappingOfAFile(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		mapped, file := stage.MapFile(t, stage.DiskDir(t), mappedText, unix.PROT_READ|unix.PROT_WRITE)
		region, err := r.exposeFor(mapped[7:], uverbs.RemoteWrite)
		must.OK(t, err)
		must.OK(t, r.try(uverbs.OpWrite, region.Key(), region.Addr()+5000, []byte("written")))
		r.revoke(region)
		got, err := os.ReadFile(file.Name())
		if must.OK(t, err); !bytes.Equal(got, slices.Concat(mappedText[:5007], []byte("written"), mappedText[5014:])) {
			t.Error("the file does not hold what the peer wrote, between its own bytes")
		}
	})
}

func TestMemoryThatCannotBeReadIsRefused(t *testing.T) {
	eachStrategy(t, func(t *testing.T, r *rig) {
		mapped, _ := stage.MapFile(t, t.TempDir(), mappedText, unix.PROT_NONE)
		_, err := r.exposeFor(mapped, uverbs.RemoteRead)
		must.Match(t, err, unix.EFAULT)
		r.revoke(r.expose(make([]byte, 100)))
	})
}

// canOnlyBeRead takes a read-only mapping of mappedText.
func canOnlyBeRead(t *testing.T, r *rig, mapped []byte) {
	t.Helper()
	region, err := r.exposeFor(mapped[7:], uverbs.RemoteRead)
	must.OK(t, err)
	got := make([]byte, len(mapped)-7)
	must.OK(t, r.try(uverbs.OpRead, region.Key(), region.Addr(), got))
	if r.revoke(region); !bytes.Equal(got, mappedText[7:]) {
		t.Error("the peer read other bytes")
	}
	_, err = r.exposeFor(mapped, uverbs.RemoteWrite)
	must.Match(t, err, unix.EFAULT)
}
