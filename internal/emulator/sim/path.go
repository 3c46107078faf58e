package sim

import (
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

const (
	// routedHopLimit comes from the route, in place of the caller's.
	routedHopLimit = 64
	flowLabelMask  = 1<<20 - 1
)

// resolvePath checks an address as rdma_check_ah_attr does and, if asked to,
// looks its neighbour up on RoCE.
func (k *Kernel) resolvePath(from *device, to *abi.IbUverbsQpDest, findNeighbour bool) (path connectx.Path, err error) {
	source, known := from.gid(int(to.SgidIndex))
	switch {
	case to.PortNum != onlyPort || to.IsGlobal == 0 && !from.InfiniBand, to.IsGlobal != 0 && to.SgidIndex >= connectx.GIDTableSize:
		return path, syscall.EINVAL
	case to.IsGlobal != 0 && !known:
		return path, syscall.ENODATA
	case to.IsGlobal != 0:
		path = connectx.Path{GID: to.Dgid, Source: to.SgidIndex, HopLimit: to.HopLimit, Class: to.TrafficClass, FlowLabel: to.FlowLabel & flowLabelMask}
	}
	if from.InfiniBand {
		path.LID, path.PathBits, path.Level, path.Global = to.Dlid, to.SrcPathBits&0x7f, to.Sl&0xf, to.IsGlobal != 0
	} else if findNeighbour {
		err = k.findNeighbour(source, &path)
	}
	return path, err
}

// findNeighbour follows ib_resolve_eth_dmac.
func (k *Kernel) findNeighbour(source gid, path *connectx.Path) error {
	destination := netip.AddrFrom16(path.GID)
	if destination.IsMulticast() {
		return nil
	}
	if source.address.Is4In6() != destination.Is4In6() {
		return syscall.EINVAL
	}
	path.HopLimit = routedHopLimit
	for _, d := range k.present() {
		if !d.InfiniBand && slices.ContainsFunc(d.gids, func(g gid) bool { return g.address == destination }) {
			path.MAC = d.mac()
			return nil
		}
	}
	switch _, err := k.route(destination); {
	case destination.Unmap() == silentPeer:
		return nil
	case err != nil && !destination.Is4In6(): // IPv4 takes what has no route for a neighbour
		return err
	}
	return syscall.ETIMEDOUT
}

// describePath follows to_rdma_ah_attr, which knows no service level on RoCE.
func (d *device) describePath(path *connectx.Path) abi.IbUverbsQpDest {
	dest := abi.IbUverbsQpDest{PortNum: onlyPort, Dlid: path.LID, SrcPathBits: path.PathBits, Sl: path.Level, StaticRate: kernelRate(path.Rate)}
	if path.Global || !d.InfiniBand {
		dest.IsGlobal, dest.Dgid, dest.SgidIndex = 1, path.GID, path.Source
		dest.HopLimit, dest.TrafficClass, dest.FlowLabel = path.HopLimit, path.Class, path.FlowLabel
	}
	return dest
}

// newRates are the kernel's ib_rate for each of the adapter's first codes. Its
// later codes are the kernel's first rates, moved up by rateOffset.
var newRates = [...]uint8{0, 12, 15, 16, 17, 20, 21}

const (
	rateOffset           = 5
	slowestRate, rate800 = 2, 23
	lastRateCode         = 15
)

// adapterRate follows mlx5r_ib_rate, for an adapter that has every code.
func adapterRate(rate uint8) (code uint8, known bool) {
	switch {
	case rate == 0 || rate == rate800:
		return 0, true
	case rate < slowestRate || rate > rate800:
		return 0, false
	}
	for ; rate+rateOffset > lastRateCode; rate-- {
		if i := slices.Index(newRates[:], rate); i >= 0 {
			return uint8(i), true
		}
	}
	return rate + rateOffset, true
}

func kernelRate(code uint8) uint8 {
	if int(code) < len(newRates) {
		return newRates[code]
	}
	return code - rateOffset
}

// ah is an address handle. The provider keeps the address itself.
type ah struct{ pd *pd }

func (*ah) busy() bool      { return false }
func (a *ah) free(*context) { a.pd.users-- }

func createAH(c *command, request *abi.IbUverbsCreateAh, response *abi.IbUverbsCreateAhResp) error {
	attr := request.Attr
	if attr.PortNum != onlyPort {
		return syscall.EINVAL
	}
	domain, err := lookUp[*pd](c.ctx, abi.UVERBS_OBJECT_PD, request.PdHandle)
	if err != nil {
		return err
	}
	path, err := c.ctx.kernel.resolvePath(c.ctx.dev, &abi.IbUverbsQpDest{
		Dgid: attr.Grh.Dgid, SgidIndex: attr.Grh.SgidIndex, Dlid: attr.Dlid, IsGlobal: attr.IsGlobal, PortNum: attr.PortNum,
	}, true)
	if err != nil {
		return err
	}
	if !c.ctx.dev.InfiniBand {
		var driver abi.Mlx5IbCreateAhResp
		driver.ResponseLength = uint32(unsafe.Offsetof(driver.Reserved))
		if len(c.out(abi.UVERBS_ATTR_UHW_OUT)) < int(driver.ResponseLength) {
			return syscall.EINVAL
		}
		driver.Dmac = path.MAC
		put(c, abi.UVERBS_ATTR_UHW_OUT, driver)
	}
	if _, known := adapterRate(attr.StaticRate); !known {
		return syscall.EINVAL
	}
	domain.users++
	response.AhHandle = c.ctx.add(abi.UVERBS_OBJECT_AH, &ah{domain})
	return nil
}
