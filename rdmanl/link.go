package rdmanl

import (
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// The kernel's IB_DEVICE_NAME_MAX and IFNAMSIZ, less the final NUL.
const (
	maxDeviceName = 63
	maxNetdevName = 15
)

// checkName refuses what the kernel would cut short, expand or misplace.
func checkName(what, name string, limit int) error {
	if name == "" || name == "." || name == ".." || len(name) > limit || strings.ContainsAny(name, "%/\x00 \t\r\n") {
		return fmt.Errorf("%w: the %s needs 1 to %d bytes, with no space, / or %%", syscall.EINVAL, what, limit)
	}
	return nil
}

// AddRXE makes a Soft-RoCE device with the given name on a network interface.
// The kernel loads rdma_rxe for it if need be.
func (c *Conn) AddRXE(name, netdev string) error {
	return fail(fmt.Sprintf("add rxe device %q on %q", name, netdev), c.addRXE(name, netdev))
}

func (c *Conn) addRXE(name, netdev string) error {
	if err := checkName("device name", name, maxDeviceName); err != nil {
		return err
	}
	if err := checkName("interface name", netdev, maxNetdevName); err != nil {
		return err
	}
	r := newRequest(abi.RDMA_NLDEV_CMD_NEWLINK, netlink.Acknowledge)
	r.String(abi.RDMA_NLDEV_ATTR_DEV_NAME, name)
	r.String(abi.RDMA_NLDEV_ATTR_LINK_TYPE, "rxe")
	r.String(abi.RDMA_NLDEV_ATTR_NDEV_NAME, netdev)
	_, err := c.execute(r)
	for errno, cause := range addRXECauses {
		if errors.Is(err, errno) {
			return fmt.Errorf("%s (%w)", cause, err)
		}
	}
	return err
}

var addRXECauses = map[syscall.Errno]string{
	syscall.ENODEV: "no network interface has that name; `ip link` lists them",
	syscall.EEXIST: "the interface already has an rxe device",
	syscall.EPERM:  "not permitted to this user, or on a VLAN, where its parent interface is the one to use",
	syscall.ENFILE: "another RDMA device has that name; choose a new one",
	syscall.EINVAL: "the kernel has no Soft-RoCE driver loaded; run: sudo modprobe rdma_rxe",
	syscall.ENOENT: "the kernel has no CRC32 loaded; run: sudo modprobe crc32_generic",
}

// DeleteLink deletes a software device, such as one that AddRXE made. It
// blocks until every process has closed the device.
func (c *Conn) DeleteLink(name string) error {
	device, err := c.named(name)
	if err == nil {
		_, err = c.execute(deviceRequest(abi.RDMA_NLDEV_CMD_DELLINK, netlink.Acknowledge, device.Index))
	}
	if errors.Is(err, syscall.EINVAL) {
		err = fmt.Errorf("only a software device can be deleted (%w)", err)
	}
	return fail(fmt.Sprintf("delete %q", name), err)
}
