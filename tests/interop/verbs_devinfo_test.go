package interop

import (
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestVerbsListingAgainstDevinfo(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Veth(t) // so that there are several devices
		output, err := exec.Command("ibv_devinfo", "-v").Output()
		if err != nil {
			t.Fatal(err)
		}
		theirs := parseDevinfo(string(output))
		devices, err := uverbs.Devices()
		if err != nil || len(devices) != len(theirs) || len(devices) < 3 {
			t.Fatalf("we list %+v, error %v; ibv_devinfo lists %d devices", devices, err, len(theirs))
		}
		for _, info := range devices {
			ours, shown := describeAsDevinfo(t, info), map[string]string{}
			for name, value := range theirs[info.Name] {
				if _, known := ours[name]; known || strings.HasPrefix(name, "GID") {
					shown[name] = value
				}
			}
			if diff := cmp.Diff(shown, ours); diff != "" {
				t.Errorf("%s (-ibv_devinfo +ours):\n%s", info.Name, diff)
			}
		}
	})
}

// parseDevinfo returns each device's fields, without the numbers in brackets.
func parseDevinfo(output string) map[string]map[string]string {
	devices := map[string]map[string]string{}
	var fields map[string]string
	for line := range strings.Lines(output) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		value, _, _ = strings.Cut(strings.TrimSpace(value), " (")
		if name == "hca_id" {
			fields = map[string]string{}
			devices[value] = fields
		}
		// It spells out every group of a RoCE v1 address.
		if text, kind, _ := strings.Cut(value, ", "); strings.HasPrefix(name, "GID") {
			value = netip.MustParseAddr(text).String() + ", " + kind
		}
		fields[name] = value
	}
	return devices
}

func describeAsDevinfo(t *testing.T, info uverbs.DeviceInfo) map[string]string {
	device, err := uverbs.Open(info.Name)
	if err != nil {
		t.Fatal(err)
	}
	a := device.Attr()
	p, portErr := device.Port(1)
	gids, gidErr := device.GIDs(1)
	if err := errors.Join(info.Err, portErr, gidErr, device.Close()); err != nil {
		t.Fatal(err)
	}
	guid := func(n uint64) string {
		return fmt.Sprintf("%04x:%04x:%04x:%04x", uint16(n>>48), uint16(n>>32), uint16(n>>16), uint16(n))
	}
	fields := map[string]string{}
	for name, value := range map[string]any{
		"fw_ver": a.Firmware, "node_guid": guid(info.NodeGUID), "sys_image_guid": guid(a.SystemImageGUID),
		"vendor_id": fmt.Sprintf("0x%04x", a.VendorID), "vendor_part_id": a.PartID, "hw_ver": fmt.Sprintf("0x%X", a.HardwareVersion),
		"phys_port_cnt": a.Ports, "max_mr_size": fmt.Sprintf("%#x", a.MaxMRSize), "device_cap_flags": fmt.Sprintf("0x%08x", a.Capabilities),
		"max_qp": a.MaxQP, "max_qp_wr": a.MaxQPWR, "max_sge": a.MaxSGE, "max_sge_rd": a.MaxReadSGE, "max_cq": a.MaxCQ, "max_cqe": a.MaxCQE,
		"max_mr": a.MaxMR, "max_pd": a.MaxPD, "max_qp_rd_atom": a.MaxQPReadAtomic, "max_qp_init_rd_atom": a.MaxQPInitReadAtomic,
		"max_mw": a.MaxMW, "max_ah": a.MaxAH, "max_srq": a.MaxSRQ, "max_srq_wr": a.MaxSRQWR, "max_srq_sge": a.MaxSRQSGE,
		"num_comp_vectors": a.CompletionVectors,

		"state": "PORT_" + p.State.String(), "phys_state": p.PhysicalState, "link_layer": p.LinkLayer, "max_mtu": p.MaxMTU, "active_mtu": p.ActiveMTU,
		"sm_lid": p.SMLID, "port_lid": p.LID, "port_lmc": fmt.Sprintf("0x%02x", p.LMC), "sm_sl": p.SMSL, "subnet_timeout": p.SubnetTimeout,
		"max_msg_sz": fmt.Sprintf("%#x", p.MaxMessage), "port_cap_flags": fmt.Sprintf("0x%08x", p.Capabilities),
		"pkey_tbl_len": p.PKeyTableLen, "gid_tbl_len": p.GIDTableLen,
		"active_width": fmt.Sprint(p.Lanes, "X"), "active_speed": fmt.Sprintf("%.1f Gbps", float64(p.LaneMbps)/1000),
	} {
		fields[name] = fmt.Sprint(value)
	}
	for _, gid := range gids {
		fields[fmt.Sprintf("GID[%3d]", gid.Index)] = fmt.Sprintf("%v, %v", netip.AddrFrom16(gid.Addr.As16()), gid.Type)
	}
	return fields
}
