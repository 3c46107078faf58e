package uverbs_test

import (
	"errors"
	"io/fs"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/ioctl"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceDevice(t *testing.T) {
	conform(t,
		trial{"listed", listed}, trial{"names as typed", namesAsTyped}, trial{"port and GID", portAndGID},
		trial{"cannot be opened", cannotBeOpened}, trial{"pinned bytes", pinnedBytes}, trial{"idle wait sleeps", idleWaitSleeps},
		trial{"own command", ownCommand})
}

func ownCommand(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	var response abi.IbUverbsQueryQpResp
	query := func(channel *ioctl.Channel) error {
		request := abi.IbUverbsQueryQp{QpHandle: a.qp.Handle()}
		return channel.Invoke(abi.IB_USER_VERBS_CMD_QUERY_QP, ioctl.Payload{In: abi.Bytes(&request), Out: abi.Bytes(&response)}, ioctl.Payload{})
	}
	r.ok(r.device.Command(query))
	r.equal("the peer's number", response.DestQpNum, b.qp.Num())

	other := must.Value(uverbs.Open(r.on.Name))
	r.ok(other.Close())
	r.refused(other.Command(query), uverbs.ErrClosed)
}

func (r *rig) listing() uverbs.DeviceInfo {
	r.Helper()
	devices := must.Value(uverbs.Devices())
	i := slices.IndexFunc(devices, func(d uverbs.DeviceInfo) bool { return d.Name == r.on.Name })
	if i < 0 {
		r.Fatalf("%s is not among %+v", r.on.Name, devices)
	}
	return devices[i]
}

func listed(r *rig) {
	d := r.device
	r.equal("listing", r.listing(), uverbs.DeviceInfo{Name: d.Name(), Driver: d.Driver(), Index: d.Index(), NodeGUID: d.Attr().NodeGUID, Active: true})
	r.equal("a known driver", d.Driver() == "rxe" || d.Driver() == "mlx5", true)
}

func namesAsTyped(r *rig) {
	for _, name := range []string{strings.ToUpper(r.on.Name), " " + r.on.Name + "\n"} {
		device := must.Value(uverbs.Open(name))
		r.equal("name", device.Name(), r.on.Name)
		r.ok(device.Close())
	}
	r.ok(must.Value(uverbs.Open("")).Close())
	r.refused(errorOf(uverbs.Open("nonesuch")), uverbs.ErrNoDevice, "nonesuch", r.on.Name)
}

func portAndGID(r *rig) {
	gid := must.Value(r.device.GIDFor(r.on.Addr))
	r.equal("listed", slices.Contains(must.Value(r.device.GIDs(gid.Port)), gid), true)
	r.equal("among the addresses", slices.Contains(must.Value(r.device.Addrs(0)), uverbs.PortAddr{Addr: r.on.Addr, Interface: r.on.Netdev, GID: gid}), true)
	r.equal("IPv4 in IPv6's form", must.Value(r.device.GIDFor(netip.AddrFrom16(r.on.Addr.As16()))), gid)
	port := must.Value(r.device.Port(gid.Port))
	if port.State != rdmanl.PortActive || port.ActiveMTU < 256 || port.ActiveMTU > port.MaxMTU {
		r.Errorf("port %+v", port)
	}
	if port.LinkLayer == uverbs.InfiniBand {
		r.equal("type", gid.Type, uverbs.GIDInfiniBand)
		return
	}
	r.equal("address", gid.Addr, r.on.Addr)
	r.equal("type", gid.Type, uverbs.GIDRoCEv2)
	r.equal("link layer", port.LinkLayer, uverbs.Ethernet)
	r.equal("needs a GID", port.NeedsGID, true)
}

// refusingKernel is a container's view: the devices show, but do not open.
type refusingKernel struct {
	sys.Kernel
	errno syscall.Errno
}

func (k refusingKernel) Open(path string) (sys.File, error) {
	return nil, &fs.PathError{Op: "open", Path: path, Err: k.errno}
}

func cannotBeOpened(r *rig) {
	for errno, cure := range map[syscall.Errno]string{syscall.ENOENT: "node is missing", syscall.EACCES: "mode or group", syscall.EPERM: "device cgroup"} {
		func() {
			defer sys.Use(refusingKernel{sys.Current(), errno})()
			r.refused(r.listing().Err, errno, cure, "/dev/infiniband/uverbs")
			r.refused(errorOf(uverbs.Open(r.on.Name)), errno, cure, r.on.Name)
			r.refused(errorOf(uverbs.Open("")), uverbs.ErrNoDevice, cure, r.on.Name)
		}()
	}
}

func pinnedBytes(r *rig) {
	pd, kernel := must.Value(r.device.AllocPD()), sys.Current()
	page, before := kernel.PageSize(), kernel.Ledger().Pinned()
	whole := must.Value(pd.Register(make([]byte, 3*page), 0))
	toNextPage := page - int(whole.Addr()%uint64(page))
	r.ok(whole.Close())
	straddling := must.Value(pd.Register(whole.Bytes()[toNextPage-1:][:2], 0))
	r.equal("pinned by two bytes on two pages", kernel.Ledger().Pinned()-before, int64(2*page))
	r.ok(straddling.Close())
	r.equal("pinned after Close", kernel.Ledger().Pinned(), before)
}

func waitIsParked() bool {
	stacks := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		state, _, _ := strings.Cut(stack, "\n")
		if strings.Contains(stack, "(*sleeper).sleep") && !strings.Contains(state, "runn") && !strings.Contains(state, "syscall") {
			return true
		}
	}
	return false
}

func idleWaitSleeps(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	b.receive(0, nil)
	result := make(chan error)
	go func() { result <- errorOf(b.cq.Wait(r.ctx, make([]uverbs.Completion, 1))) }()
	for !waitIsParked() {
		r.ok(r.ctx.Err())
		runtime.Gosched()
	}
	a.send(uverbs.SendWR{})
	r.ok(<-result)
}

func (r *rig) lacksLockedMemory(err error, limit, wanted int64) {
	r.Helper()
	r.refused(err, uverbs.ErrLockedMemory, "ulimit -l", "LimitMEMLOCK", "setcap", r.on.Name)
	lack, _ := errors.AsType[*uverbs.LockedMemoryError](err)
	if !errors.Is(err, syscall.ENOMEM) || lack.Limit != limit || lack.Wanted < wanted || lack.Pinned != sys.Current().Ledger().Pinned() {
		r.Errorf("got %+v, want a limit of %d and %d wanted", *lack, limit, wanted)
	}
}
