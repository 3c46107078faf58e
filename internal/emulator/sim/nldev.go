package sim

import (
	"bytes"
	"errors"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// nldev is the client's part of a message type.
const nldev = abi.RDMA_NL_NLDEV << 10

func encode(fill func(*netlink.AttributeEncoder)) []byte {
	e := netlink.NewAttributeEncoder()
	fill(e)
	data, _ := e.Encode() // only an attribute of 64 KiB can fail
	return data
}

// describe encodes attributes after those that name the device.
func (d *device) describe(fill func(*netlink.AttributeEncoder)) []byte {
	return encode(func(e *netlink.AttributeEncoder) {
		e.Uint32(abi.RDMA_NLDEV_ATTR_DEV_INDEX, d.index)
		e.String(abi.RDMA_NLDEV_ATTR_DEV_NAME, d.Name)
		fill(e)
	})
}

// answer returns the parts of the reply to a request.
func (k *Kernel) answer(request netlink.Message) (parts [][]byte, err error) {
	list, err := netlink.UnmarshalAttributes(request.Data)
	if err != nil {
		return nil, syscall.EINVAL
	}
	attrs := make(map[uint16][]byte)
	for _, a := range list {
		attrs[a.Type] = a.Data
	}
	var d *device
	if index, given := attrs[abi.RDMA_NLDEV_ATTR_DEV_INDEX]; given {
		for _, candidate := range k.present() {
			if bytes.Equal(abi.Bytes(&candidate.index), index) {
				d = candidate
			}
		}
		if d == nil {
			return nil, syscall.EINVAL
		}
	}
	port, hasPort := attrs[abi.RDMA_NLDEV_ATTR_PORT_INDEX]
	if hasPort && abi.Decode[uint32](port) != onlyPort {
		return nil, syscall.EINVAL
	}

	var fill func(*device, *netlink.AttributeEncoder)
	switch request.Header.Type - nldev {
	case abi.RDMA_NLDEV_CMD_SYS_GET:
		return [][]byte{encode(k.fillSystem)}, nil
	case abi.RDMA_NLDEV_CMD_GET_CHARDEV:
		return k.characterDevice(d, string(bytes.TrimRight(attrs[abi.RDMA_NLDEV_ATTR_CHARDEV_TYPE], "\x00")))
	case abi.RDMA_NLDEV_CMD_NEWLINK, abi.RDMA_NLDEV_CMD_DELLINK, abi.RDMA_NLDEV_CMD_SET, abi.RDMA_NLDEV_CMD_SYS_SET:
		return nil, syscall.EPERM
	case abi.RDMA_NLDEV_CMD_GET:
		fill = fillDevice
	case abi.RDMA_NLDEV_CMD_RES_GET:
		fill = k.fillResources
	case abi.RDMA_NLDEV_CMD_PORT_GET:
		if fill = fillPort; d == nil || !hasPort && !isDump(request) {
			return nil, syscall.EINVAL
		}
	default:
		return nil, syscall.EOPNOTSUPP
	}
	devices := []*device{d}
	if d == nil {
		if devices = k.present(); !isDump(request) {
			return nil, syscall.EINVAL
		}
	}
	for _, d := range devices {
		parts = append(parts, d.describe(func(e *netlink.AttributeEncoder) { fill(d, e) }))
	}
	return parts, nil
}

func fillDevice(d *device, e *netlink.AttributeEncoder) {
	const channelAdapter = 1
	protocol := "roce"
	if d.InfiniBand {
		protocol = "ib"
	}
	e.Uint32(abi.RDMA_NLDEV_ATTR_PORT_INDEX, onlyPort)
	e.Uint64(abi.RDMA_NLDEV_ATTR_CAP_FLAGS, d.capabilities())
	e.String(abi.RDMA_NLDEV_ATTR_FW_VERSION, firmware)
	e.Uint64(abi.RDMA_NLDEV_ATTR_NODE_GUID, d.guid())
	e.Uint64(abi.RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, d.guid())
	e.Uint8(abi.RDMA_NLDEV_ATTR_DEV_NODE_TYPE, channelAdapter)
	e.Uint8(abi.RDMA_NLDEV_ATTR_DEV_DIM, 1)
	e.String(abi.RDMA_NLDEV_ATTR_DEV_PROTOCOL, protocol)
}

func fillPort(d *device, e *netlink.AttributeEncoder) {
	logical, physical := d.portState()
	e.Uint32(abi.RDMA_NLDEV_ATTR_PORT_INDEX, onlyPort)
	e.Uint8(abi.RDMA_NLDEV_ATTR_PORT_STATE, logical)
	e.Uint8(abi.RDMA_NLDEV_ATTR_PORT_PHYS_STATE, physical)
	if !d.InfiniBand {
		e.Uint32(abi.RDMA_NLDEV_ATTR_NDEV_INDEX, d.ifindex())
		e.String(abi.RDMA_NLDEV_ATTR_NDEV_NAME, d.netdev())
		return
	}
	e.Uint64(abi.RDMA_NLDEV_ATTR_CAP_FLAGS, abi.IB_UVERBS_PCF_CM_SUP)
	e.Uint64(abi.RDMA_NLDEV_ATTR_SUBNET_PREFIX, subnetPrefix)
	e.Uint32(abi.RDMA_NLDEV_ATTR_LID, uint32(d.lid()))
	e.Uint32(abi.RDMA_NLDEV_ATTR_SM_LID, subnetManager)
	e.Uint8(abi.RDMA_NLDEV_ATTR_LMC, 0)
}

func (k *Kernel) fillResources(d *device, e *netlink.AttributeEncoder) {
	var u Usage
	u.addObjects(d)
	for _, id := range k.cm.ids {
		if id.dev == d {
			u.CMIDs++
		}
	}
	e.Bytes(abi.RDMA_NLDEV_ATTR_RES_SUMMARY, encode(func(table *netlink.AttributeEncoder) {
		for _, count := range []struct {
			name string
			n    int
		}{{"pd", u.PDs}, {"cq", u.CQs}, {"qp", u.QPs}, {"cm_id", u.CMIDs}, {"mr", u.MRs}, {"ctx", u.Contexts}, {"srq", u.SRQs}} {
			table.Bytes(abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY, encode(func(entry *netlink.AttributeEncoder) {
				entry.String(abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, count.name)
				entry.Uint64(abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR, uint64(count.n))
			}))
		}
	}))
}

func (k *Kernel) fillSystem(e *netlink.AttributeEncoder) {
	const sharedNamespaces = 1
	e.Uint8(abi.RDMA_NLDEV_SYS_ATTR_NETNS_MODE, sharedNamespaces)
	e.Uint8(abi.RDMA_NLDEV_SYS_ATTR_PRIVILEGED_QKEY_MODE, 0)
	e.Uint8(abi.RDMA_NLDEV_SYS_ATTR_MONITOR_MODE, 1)
	e.Uint8(abi.RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, 1)
}

func (k *Kernel) characterDevice(d *device, client string) ([][]byte, error) {
	const miscMajor, cmMinor = 10, 58
	node := func(e *netlink.AttributeEncoder, name string, major, minor, version uint64) {
		e.Uint64(abi.RDMA_NLDEV_ATTR_CHARDEV, minor&0xff|major<<8|minor&^0xff<<12)
		e.Uint64(abi.RDMA_NLDEV_ATTR_CHARDEV_ABI, version)
		e.String(abi.RDMA_NLDEV_ATTR_CHARDEV_NAME, name)
	}
	switch {
	case client == "uverbs" && d != nil:
		return [][]byte{encode(func(e *netlink.AttributeEncoder) {
			e.Uint32(abi.RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, d.DriverID)
			node(e, d.node(), uverbsMajor, uint64(uverbsMinor+d.position), d.ABI)
		})}, nil
	case client == cmNode && d == nil && !errors.Is(k.config.CMError, syscall.ENOENT):
		return [][]byte{encode(func(e *netlink.AttributeEncoder) {
			node(e, cmNode, miscMajor, cmMinor, abi.RDMA_USER_CM_ABI_VERSION)
		})}, nil
	}
	return nil, syscall.ENOENT
}
